/* Measures a folder, and deletes what its limits and its consumers allow. */
#define _POSIX_C_SOURCE 200809L
#define _DARWIN_C_SOURCE
#include "journal/retention.h"

#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "journal/catalog.h"
#include "journal/scanner.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

#define MAX_CONSUMER_BYTES (16 << 20)
/* A draft exists only for an instant, so one of this age was left by a process that was killed. */
#define STALE_DRAFT_NS INT64_C(600000000000)

struct stored_file {
    struct part_id id;
    enum file_role role;
    uint64_t bytes;
    int64_t written_ns;
    bool is_last; /* of its producer's parts */
};

struct survey {
    const char *folder;
    int64_t now_ns;
    uint64_t bytes;
    uint64_t open_producers;
    struct buffer files;     /* of struct stored_file */
    struct buffer consumers; /* their cursors, each with a zero after it */
};

static int64_t to_ns(struct timespec time) {
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static int note_file(void *context, const char *name, enum file_role role, struct part_id id) {
    struct survey *survey = context;
    struct path path = path_in(survey->folder, name, "");
    struct stat status;
    if (stat(path.text, &status) < 0)
        return errno == ENOENT ? 0 : errno;
    struct stored_file file = {id, role, (uint64_t)status.st_size, to_ns(status.st_mtim), false};
    if (role == FILE_DRAFT && survey->now_ns - file.written_ns > STALE_DRAFT_NS)
        unlink(path.text);
    survey->bytes += file.bytes;
    if (role == FILE_CONSUMER) {
        /* An unreadable cursor becomes an empty text, which counts as having committed nothing. */
        read_into(&survey->consumers, path, 0, MAX_CONSUMER_BYTES);
        return buffer_append(&survey->consumers, "", 1) ? 0 : ENOMEM;
    }
    return role == FILE_DRAFT || buffer_append(&survey->files, &file, sizeof file) ? 0 : ENOMEM;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* A producer's marker comes first, and each index right after its part. */
static int by_name(const void *left, const void *right) {
    const struct stored_file *a = left, *b = right;
    if (a->id.serial != b->id.serial)
        return COMPARE(a->id.serial, b->id.serial);
    if (a->role == FILE_MARKER || b->role == FILE_MARKER)
        return COMPARE(b->role, a->role);
    return a->id.number != b->id.number ? COMPARE(a->id.number, b->id.number)
                                        : COMPARE(a->role, b->role);
}

static int by_age(const void *left, const void *right) {
    const struct stored_file *a = left, *b = right;
    return a->written_ns != b->written_ns ? COMPARE(a->written_ns, b->written_ns) : by_name(a, b);
}

/* An open part counts at the size that it will reach, so the folder needs measuring only when a
 * part begins. */
static void reserve_growth(struct survey *survey, const struct stored_file *part) {
    struct journal_label label;
    if (!journal_read_label(part_path(survey->folder, part->id).text, &label) &&
        label.limit_bytes > part->bytes && producer_may_go_on(survey->folder, part->id.serial))
        survey->bytes += label.limit_bytes - part->bytes;
}

/* Reduces the list to the parts, in the order of deletion. Each one's size includes its index. */
static size_t line_up_parts(struct survey *survey) {
    struct stored_file *files = (struct stored_file *)survey->files.bytes;
    size_t count = survey->files.length / sizeof *files, parts = 0;
    if (!count)
        return 0;
    qsort(files, count, sizeof *files, by_name);
    uint64_t marked = 0;
    for (size_t i = 0; i < count; i++) {
        struct stored_file file = files[i], *last = parts ? &files[parts - 1] : NULL;
        if (last && last->id.serial != file.id.serial)
            last = NULL;
        if (file.role == FILE_MARKER) {
            marked = file.id.serial;
            survey->open_producers++;
        } else if (file.role == FILE_PART) {
            /* A producer's parts are deleted in order, even if the clock was set back. */
            if (last && file.written_ns < last->written_ns)
                file.written_ns = last->written_ns;
            last = &files[parts++];
            *last = file;
        } else if (last && last->id.number == file.id.number) {
            last->bytes += file.bytes;
        }
        if (last && (i + 1 == count || files[i + 1].id.serial != file.id.serial)) {
            last->is_last = true;
            if (marked == file.id.serial)
                reserve_growth(survey, last);
        }
    }
    qsort(files, parts, sizeof *files, by_age);
    return parts;
}

/* pyobserver/journal/cursor.py writes these, as "journal:ID:HIGHEST_SERIAL.POSITION_...". */
static bool has_committed(const char *cursor, uint64_t serial, uint64_t position) {
    const char *id = strchr(cursor, ':'), *highest = id ? strchr(id + 1, ':') : NULL;
    char *at;
    if (!highest || strtoull(highest + 1, &at, 10) < serial)
        return false;
    while ((at = strchr(at, '_')))
        if (strtoull(at + 1, &at, 10) == serial)
            return *at == '.' && strtoull(at + 1, NULL, 10) >= position;
    return true;
}

static bool is_committed(const struct survey *survey, const struct stored_file *part) {
    const struct buffer *cursors = &survey->consumers;
    if (!cursors->length)
        return true;
    struct part_id next = {part->id.serial, part->id.number + 1};
    struct journal_label label;
    struct catalog_entry entry;
    uint64_t end = UINT64_MAX;
    if (!journal_read_label(part_path(survey->folder, next).text, &label))
        end = label.first_position;
    else if (!catalog_read(survey->folder, next.serial, &entry) && entry.ending != JOURNAL_OPEN)
        end = entry.length;
    for (size_t at = 0; at < cursors->length; at += strlen(cursors->bytes + at) + 1)
        if (!has_committed(cursors->bytes + at, next.serial, end))
            return false;
    return true;
}

int journal_seal_as_stored(const char *folder, uint64_t serial) {
    struct catalog_entry entry;
    struct stored_end end;
    int error = catalog_read(folder, serial, &entry);
    if (!error && entry.ending != JOURNAL_OPEN)
        unlink(marker_path(folder, serial).text);
    if (error || entry.ending != JOURNAL_OPEN || (error = journal_find_end(folder, serial, &end)))
        return error;
    return catalog_seal(folder, serial, end.claimed, end.ending ? end.ending : JOURNAL_LOST);
}

/* A producer's last part is deleted only once the catalog has the producer's length. Readers need
 * that length to count what they missed. */
static bool delete_part(const char *folder, const struct stored_file *part) {
    if (part->is_last && (producer_may_go_on(folder, part->id.serial) ||
                          journal_seal_as_stored(folder, part->id.serial)))
        return false;
    unlink(index_path(folder, part->id).text);
    return unlink(part_path(folder, part->id).text) == 0 || errno == ENOENT;
}

uint64_t retention_enforce(const char *folder, uint64_t max_bytes, int64_t max_age_ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct survey survey = {.folder = folder, .now_ns = to_ns(now)};
    survey.bytes = JOURNAL_LABELS_BYTES + catalog_count(folder) * sizeof(struct catalog_entry);
    size_t count = visit_files(folder, note_file, &survey) ? 0 : line_up_parts(&survey);
    for (size_t i = 0; i < count; i++) {
        const struct stored_file *part = (struct stored_file *)survey.files.bytes + i;
        bool is_too_much = max_bytes && survey.bytes > max_bytes;
        bool is_too_old = max_age_ns && survey.now_ns - part->written_ns > max_age_ns;
        if (!is_too_much && !is_too_old)
            break;
        if ((is_too_much || is_committed(&survey, part)) && delete_part(folder, part))
            survey.bytes -= part->bytes;
    }
    buffer_free(&survey.files);
    buffer_free(&survey.consumers);
    return survey.open_producers;
}
