/* Python calls these through cffi's `lib`, which releases the GIL. They are for set-up and for
 * blocking waits. The compiler fills in each `...`. */

#define RING_LAYOUT ...
#define CHANNEL_BYTES ...
#define RING_MAX_CAPACITY ...
#define RING_MIN_ARENA_BYTES ...
#define RING_MAX_ARENA_BYTES ...

enum segment_status { SEGMENT_OK, SEGMENT_NOT_OURS, SEGMENT_OTHER_LAYOUT, SEGMENT_DAMAGED, ... };

size_t ring_bytes(uint64_t capacity, uint64_t arena_bytes);
int platform_reserve(int fd, int64_t size);

#define OPEN_RUNS_BYTES ...
bool open_runs_may_have(void *runs, const char *run_id, size_t length);

struct channel;
void channel_create(struct channel *channel);
enum segment_status channel_check(struct channel *channel, size_t size);
uint64_t channel_rings(struct channel *channel);
void channel_wake(struct channel *channel);

/* The rest is for the journal. A function that returns an int returns 0 or an errno. */

#define RING_LINK_BYTES ...
#define JOURNAL_VERSION ...
#define JOURNAL_NOT_OURS ...
#define JOURNAL_OTHER_VERSION ...
#define JOURNAL_MAX_FOLDER_BYTES ...

enum file_role { FILE_PART, FILE_INDEX, FILE_MARKER, FILE_CONSUMER, ... };
enum journal_ending { JOURNAL_OPEN, JOURNAL_CLOSED, JOURNAL_LOST, ... };

struct path {
    char text[...];
};

struct part_id {
    uint64_t serial;
    uint64_t number;
};

struct journal_label {
    uint32_t version;
    char journal[...];
    char producer[...];
    char hub[...];
    char channel[...];
    uint64_t hubs_device;
    uint64_t hubs_inode;
    int64_t opened_ns;
    uint64_t first_position;
    uint64_t folder_device;
    uint64_t folder_inode;
    ...;
};

struct journal_settings {
    uint64_t max_bytes;
    int64_t max_age_ns;
    int64_t fsync_ns;
};

struct journal_link {
    struct journal_label label;
    struct journal_settings settings;
    char folder[...];
    uint64_t marker_inode;
    uint64_t serial;
    uint64_t is_saved;
};

struct catalog_entry {
    uint64_t length;
    uint32_t ending;
    ...;
};

struct stored_end {
    uint64_t position;
    uint64_t claimed;
    uint32_t ending;
    ...;
};

struct path catalog_path(const char *folder);
struct path marker_path(const char *folder, uint64_t serial);
struct path part_path(const char *folder, struct part_id part);
int journal_read_label(const char *path, struct journal_label *label);
int catalog_read(const char *folder, uint64_t serial, struct catalog_entry *entry);
uint64_t catalog_count(const char *folder);
int journal_find_end(const char *folder, uint64_t serial, struct stored_end *end);
int journal_seal_as_stored(const char *folder, uint64_t serial);
int index_rebuild(const char *folder, uint64_t serial, uint64_t number);
int save_ended_ring(void *memory, size_t size, const char *ring_path);
int give_up_ring(void *memory, size_t size);
