/* A hash table with one writer, in which each run has one bucket. */
#include "open_runs.h"

static uint64_t hash_of(struct text run_id) {
    uint64_t hash = run_id.length;
    for (size_t at = 0; at < run_id.length; at += 8) {
        uint64_t word = 0;
        memcpy(&word, run_id.bytes + at, run_id.length - at < 8 ? run_id.length - at : 8);
        hash = (hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
        hash ^= hash >> 32;
    }
    return hash | UINT64_C(1) << 63;
}

static shared_word *find(struct run_bucket *bucket, uint64_t hash) {
    for (size_t i = 0; i < OPEN_RUNS_IN_BUCKET; i++)
        if (atomic_load_explicit(&bucket->hashes[i], memory_order_acquire) == hash)
            return &bucket->hashes[i];
    return NULL;
}

void open_runs_add(struct open_runs *runs, struct text run_id) {
    uint64_t hash = hash_of(run_id);
    struct run_bucket *bucket = &runs->buckets[hash % OPEN_RUNS_BUCKETS];
    if (find(bucket, hash))
        return;
    shared_word *place = find(bucket, 0);
    if (place)
        atomic_store_explicit(place, hash, memory_order_release);
    else
        atomic_fetch_add(&bucket->overflow, 1);
}

void open_runs_remove(struct open_runs *runs, struct text run_id) {
    uint64_t hash = hash_of(run_id);
    struct run_bucket *bucket = &runs->buckets[hash % OPEN_RUNS_BUCKETS];
    shared_word *place = find(bucket, hash);
    if (place)
        atomic_store_explicit(place, 0, memory_order_release);
    else if (atomic_load(&bucket->overflow))
        atomic_fetch_sub(&bucket->overflow, 1);
}

bool open_runs_may_have(void *runs, const char *run_id, size_t length) {
    uint64_t hash = hash_of((struct text){run_id, length});
    struct run_bucket *bucket = &((struct open_runs *)runs)->buckets[hash % OPEN_RUNS_BUCKETS];
    return find(bucket, hash) || atomic_load(&bucket->overflow);
}
