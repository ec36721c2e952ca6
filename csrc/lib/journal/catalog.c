/* Gives out serials, and records how producers ended. */
#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "journal/catalog.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

_Atomic uint64_t fork_steps;

static uint64_t entry_offset(uint64_t serial) {
    return JOURNAL_LABELS_BYTES + (serial - 1) * sizeof(struct catalog_entry);
}

static uint32_t entry_crc(const struct catalog_entry *entry, uint64_t serial) {
    uint32_t seed = place_crc((struct part_id){.serial = serial}, 0);
    return crc32c(seed, entry, offsetof(struct catalog_entry, crc));
}

int catalog_read(const char *folder, uint64_t serial, struct catalog_entry *entry) {
    struct buffer found = {0};
    int error = read_into(&found, catalog_path(folder), entry_offset(serial), sizeof *entry);
    *entry = (struct catalog_entry){0};
    if (found.length == sizeof *entry)
        memcpy(entry, found.bytes, sizeof *entry);
    if (entry->crc != entry_crc(entry, serial) || entry->length > INT64_MAX)
        *entry = (struct catalog_entry){0};
    buffer_free(&found);
    return error == ENOENT ? 0 : error;
}

uint64_t catalog_count(const char *folder) {
    struct stat status;
    if (stat(catalog_path(folder).text, &status) < 0 || status.st_size < JOURNAL_LABELS_BYTES)
        return 0;
    return (uint64_t)(status.st_size - JOURNAL_LABELS_BYTES) / sizeof(struct catalog_entry);
}

int catalog_seal(const char *folder, uint64_t serial, uint64_t length, enum journal_ending ending) {
    struct catalog_entry entry = {length, ending, 0};
    entry.crc = entry_crc(&entry, serial);
    int fd = open_file(catalog_path(folder), O_WRONLY | O_CREAT);
    if (fd < 0)
        return errno;
    int error = write_at(fd, &entry, sizeof entry, entry_offset(serial));
    close(fd);
    if (!error)
        unlink(marker_path(folder, serial).text);
    return error;
}

struct census {
    const char *folder;
    uint64_t highest;
    uint64_t markers;
    /* the first whole label that was found, which has the journal's id */
    struct journal_label label;
};

static int adopt_label(struct census *census, struct path path) {
    if (census->label.journal[0])
        return 0;
    int error = journal_read_label(path.text, &census->label);
    if (error)
        census->label.journal[0] = 0;
    return error == JOURNAL_OTHER_VERSION ? error : 0;
}

static int count_file(void *context, const char *name, enum file_role role, struct part_id id) {
    struct census *census = context;
    if (role != FILE_PART && role != FILE_MARKER)
        return 0;
    census->markers += role == FILE_MARKER;
    if (id.serial > census->highest)
        census->highest = id.serial;
    return adopt_label(census, path_in(census->folder, name, ""));
}

/* The catalog is read again after the listing. A producer may have removed its marker while we
 * listed, and it is then in the catalog. */
static int take_census(struct census *census) {
    int error = adopt_label(census, catalog_path(census->folder));
    if (!error)
        error = visit_files(census->folder, count_file, census);
    uint64_t entries = catalog_count(census->folder);
    if (entries > census->highest)
        census->highest = entries;
    return error ? error : adopt_label(census, catalog_path(census->folder));
}

/* Opens the file so that no child of a fork keeps it. A fork between the open and the store would
 * leave the child a descriptor that it does not know of, and so the lock would outlive us. */
static int open_unshared(struct path path, _Atomic int *fd) {
    for (;;) {
        uint64_t steps = atomic_load(&fork_steps);
        int opened = open_file(path, O_RDWR | O_CREAT | O_TRUNC);
        if (opened < 0)
            return errno;
        atomic_store(fd, opened);
        if (steps % 2 == 0 && steps == atomic_load(&fork_steps))
            return 0;
        close(atomic_exchange(fd, -1));
    }
}

/* Returns EEXIST if another producer took the serial first. The marker appears whole and locked, or
 * not at all. */
static int claim_serial(const char *folder, struct path draft, struct journal_label *label,
                        struct membership *membership) {
    struct census census = {.folder = folder};
    int error = take_census(&census);
    if (error)
        return error;
    const char *id = census.label.journal[0] ? census.label.journal : label->producer;
    memcpy(label->journal, id, sizeof label->journal);
    if ((error = write_label(membership->marker_fd, *label)))
        return error;
    uint64_t serial = census.highest + 1;
    if (link(draft.text, marker_path(folder, serial).text) < 0)
        return errno;
    /* Since the census, another producer may have taken this serial, ended and removed its
     * marker. */
    struct catalog_entry entry;
    if ((error = catalog_read(folder, serial, &entry)) || entry.ending != JOURNAL_OPEN) {
        unlink(marker_path(folder, serial).text);
        return error ? error : EEXIST;
    }
    membership->serial = serial;
    membership->open_producers = census.markers + 1;
    return 0;
}

/* A failure here does no harm: the parts hold the journal's id too, and sealing writes the
 * entry. */
static void reserve_entry(const char *folder, const struct journal_label *own, uint64_t serial) {
    struct journal_label label;
    bool is_labelled = !journal_read_label(catalog_path(folder).text, &label);
    int fd = open_file(catalog_path(folder), O_WRONLY | O_CREAT);
    if (fd < 0)
        return;
    if (!is_labelled) {
        label = (struct journal_label){0};
        memcpy(label.journal, own->journal, sizeof label.journal);
        write_label(fd, label);
    }
    write_at(fd, &(struct catalog_entry){0}, sizeof(struct catalog_entry), entry_offset(serial));
    close(fd);
}

int catalog_join(const char *folder, struct journal_label *label, const char *ring_path,
                 struct membership *membership) {
    struct path draft = path_in(folder, label->producer, ".journal-draft");
    int error = open_unshared(draft, &membership->marker_fd);
    if (error)
        return error;
    if (flock(membership->marker_fd, LOCK_EX | LOCK_NB) < 0)
        error = errno;
    else
        error = write_at(membership->marker_fd, ring_path, strlen(ring_path), JOURNAL_LABELS_BYTES);
    if (!error)
        while ((error = claim_serial(folder, draft, label, membership)) == EEXIST)
            continue;
    unlink(draft.text);
    if (error)
        close(atomic_exchange(&membership->marker_fd, -1));
    else
        reserve_entry(folder, label, membership->serial);
    return error;
}

bool producer_may_go_on(const char *folder, uint64_t serial) {
    int fd = open_file(marker_path(folder, serial), O_RDONLY);
    if (fd < 0)
        return errno != ENOENT;
    struct path ring = {0};
    bool lives = flock(fd, LOCK_SH | LOCK_NB) < 0;
    bool has_ring =
        pread(fd, ring.text, sizeof ring.text - 1, JOURNAL_LABELS_BYTES) > 0 && file_exists(ring);
    flock(fd, LOCK_UN); /* The child of a fork may have the descriptor too. */
    close(fd);
    return lives || has_ring;
}
