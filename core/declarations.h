/* What Python calls through cffi's `lib`: set-up and blocking waits, which release the GIL.
 * The compiler fills in each `...`. */

#define SEGMENT_LAYOUT ...
#define CHANNEL_BYTES ...
#define RING_MAX_CAPACITY ...
#define RING_MIN_ARENA_BYTES ...
#define RING_MAX_ARENA_BYTES ...

enum segment_status { SEGMENT_OK, SEGMENT_NOT_OURS, SEGMENT_OTHER_LAYOUT, SEGMENT_DAMAGED, ... };

size_t ring_bytes(uint64_t capacity, uint64_t arena_bytes);
int platform_reserve(int fd, int64_t size);

struct channel;
void channel_create(struct channel *channel);
enum segment_status channel_check(struct channel *channel, size_t size);
uint64_t channel_rings(struct channel *channel);
uint32_t channel_arm(struct channel *channel);
void channel_wait(struct channel *channel, uint32_t ticket, int64_t timeout_ns);
void channel_wake(struct channel *channel);
