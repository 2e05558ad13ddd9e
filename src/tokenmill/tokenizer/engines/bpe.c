#include "bpe.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The cache's keys are little-endian."
#endif

#define WINDOW_BYTES 1024 /* cut at once, so that the slots of its pieces arrive before they are read */
#define NO_MERGE UINT64_MAX

typedef struct {
    uint32_t id, previous, next;
} Symbol;

typedef struct {
    const Tables *tables;
    Cache *cache;
    const uint8_t *text_end;
    uint64_t *tree; /* for `merge`, as are the next two */
    Symbol *symbols;
    size_t capacity;
    bool failed;
} Run;

/* Each takes the place for its first id, and returns the place after its last. */
typedef uint32_t *Encode(Run *run, const uint8_t *text, size_t length, bool prefixed, uint32_t *out);

static inline uint32_t look_up(Map map, uint32_t first, uint32_t second) {
    uint64_t key = ((uint64_t)first << FIELD_BITS | second) + 1;
    size_t place = key * GOLDEN >> 40;
    for (int probe = 0; probe < MOST_PROBES; probe++) {
        uint64_t slot = map.slots[(place + probe) & map.mask];
        if (slot >> FIELD_BITS == key) return slot & NONE;
        if (!slot) break;
    }
    return NONE;
}

/* Read the character at `text`, and return its size. */
static inline size_t read_character(const uint8_t *text, size_t length, uint32_t *code) {
    size_t size = text[0] < 0xC0 ? 1 : text[0] < 0xE0 ? 2 : text[0] < 0xF0 ? 3 : 4;
    if (size > length) size = 1;
    *code = size == 1 ? text[0] : text[0] & (0x7F >> size);
    for (size_t at = 1; at < size; at++) *code = *code << 6 | (text[at] & 0x3F);
    return size;
}

/* Merging */

static bool reserve(Run *run, size_t count) {
    if (count <= run->capacity) return true;
    free(run->tree);
    run->tree = count < UINT32_MAX / 2 ? malloc(count * (2 * sizeof(uint64_t) + sizeof(Symbol))) : NULL;
    run->capacity = run->tree ? count : 0;
    run->symbols = run->tree ? (Symbol *)(run->tree + 2 * count) : NULL;
    run->failed |= !run->tree;
    return run->tree;
}

/* Return what orders the merges: the lowest rank first, and of those the leftmost. */
static inline uint64_t candidate(const Tables *tables, uint32_t left, uint32_t right, uint32_t place) {
    uint32_t rank = look_up(tables->ranks, left, right);
    if (rank >= tables->merge_count) return NO_MERGE;
    __builtin_prefetch(tables->merged + rank);
    return (uint64_t)rank << 32 | place;
}

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline void set_leaf(uint64_t *tree, size_t node, uint64_t value) {
    for (tree[node] = value; node > 1; node /= 2) tree[node / 2] = value = least(value, tree[node ^ 1]);
}

/* Merge ids in place, and return how many are left. A tournament tree, with a leaf for each symbol and the
 * next merge at its root, makes that n log n. */
static size_t merge(Run *run, uint32_t *ids, size_t count) {
    if (count < 2 || !reserve(run, count)) return count;
    const Tables *tables = run->tables;
    uint64_t *tree = run->tree;
    Symbol *symbols = run->symbols;
    for (uint32_t at = 0; at < count; at++) {
        symbols[at] = (Symbol){ids[at], at - 1, at + 1};
        tree[count + at] = at + 1 < count ? candidate(tables, ids[at], ids[at + 1], at) : NO_MERGE;
    }
    for (size_t node = count - 1; node; node--) tree[node] = least(tree[2 * node], tree[2 * node + 1]);
    while (tree[1] != NO_MERGE) {
        uint32_t at = (uint32_t)tree[1], gone = symbols[at].next;
        uint32_t before = symbols[at].previous, after = symbols[at].next = symbols[gone].next;
        uint32_t id = symbols[at].id = tables->merged[tree[1] >> 32];
        uint64_t left = at ? candidate(tables, symbols[before].id, id, before) : NO_MERGE;
        uint64_t right = after < count ? candidate(tables, id, symbols[after].id, at) : NO_MERGE;
        if (after < count) symbols[after].previous = at;
        set_leaf(tree, count + gone, NO_MERGE);
        set_leaf(tree, count + at, right);
        if (at) set_leaf(tree, count + before, left);
    }
    size_t kept = 0;
    for (uint32_t at = 0; at < count; at = symbols[at].next) ids[kept++] = symbols[at].id;
    return kept;
}

/* Encode text that holds no added token, without the cache. */
static uint32_t *by_merging(Run *run, const uint8_t *text, size_t length, bool prefixed, uint32_t *out) {
    const Rules *rules = run->tables->rules;
    size_t count = 0;
    if (prefixed) out[count++] = rules->ascii_ids[' '];
    for (size_t at = 0, size; at < length; at += size) {
        uint32_t code;
        size = read_character(text + at, length - at, &code);
        uint32_t id = code < 0x80 ? rules->ascii_ids[code] : look_up(run->tables->characters, 0, code);
        if (id != NONE)
            out[count++] = id;
        else
            for (size_t byte = 0; byte < size; byte++) out[count++] = rules->byte_ids[text[at + byte]];
    }
    return out + merge(run, out, count);
}

/* Added tokens */

/* Unicode's White_Space, which has not changed since version 6.3. */
static bool is_white_space(uint32_t code) {
    return (code >= 9 && code <= 13) || code == ' ' || code == 0x85 || code == 0xA0 || code == 0x1680 ||
           (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 || code == 0x202F ||
           code == 0x205F || code == 0x3000;
}

static size_t skip_white_space(const uint8_t *text, size_t at, size_t length) {
    for (uint32_t code; at < length;) {
        size_t size = read_character(text + at, length - at, &code);
        if (!is_white_space(code)) break;
        at += size;
    }
    return at;
}

static size_t skip_white_space_back(const uint8_t *text, size_t at, size_t first) {
    for (uint32_t code; at > first;) {
        size_t start = at - 1;
        while (start > first && (text[start] & 0xC0) == 0x80) start--;
        read_character(text + start, at - start, &code);
        if (!is_white_space(code)) break;
        at = start;
    }
    return at;
}

/* Find the longest added token at the start of `text`, and return its size, or 0. */
static size_t match_added(const Tables *tables, const uint8_t *text, size_t length, uint32_t *token) {
    size_t size = 0;
    uint32_t node = 0;
    for (size_t at = 0; at < length; at++) {
        if ((node = look_up(tables->trie, node, text[at])) >= tables->node_count) break;
        if (tables->added[node] != NONE) *token = tables->added[node], size = at + 1;
    }
    return size;
}

static uint32_t *stretch(Run *run, const uint8_t *text, size_t start, size_t stop, Encode *encode,
                         uint32_t prefix, uint32_t *out) {
    if (start == stop) return out;
    bool has_one = text[start] == ' ' || (stop - start >= 3 && !memcmp(text + start, "\xE2\x96\x81", 3));
    bool wants_one = prefix == PREFIX_IF_MISSING || (prefix == PREFIX_FIRST_IF_MISSING && !start);
    return encode(run, text + start, stop - start, prefix == PREFIX_ALWAYS || (wants_one && !has_one), out);
}

/* Write the added tokens in `text`, leftmost and longest first, and `encode` the stretches between them. */
static uint32_t *around_added(Run *run, const uint8_t *text, size_t length, Encode *encode, uint32_t prefix,
                              uint32_t *out) {
    const uint8_t *starts_added = run->tables->rules->starts_added;
    size_t done = 0;
    for (size_t at = 0; at < length;) {
        uint32_t token = NONE;
        size_t size = starts_added[text[at]] ? match_added(run->tables, text + at, length - at, &token) : 0;
        if (!size || token & STAYS_TEXT) {
            at += size ? size : 1;
            continue;
        }
        size_t stop = token & STRIPS_LEFT ? skip_white_space_back(text, at, done) : at;
        out = stretch(run, text, done, stop, encode, prefix, out);
        *out++ = token & NONE;
        done = at = token & STRIPS_RIGHT ? skip_white_space(text, at + size, length) : at + size;
    }
    return stretch(run, text, done, length, encode, prefix, out);
}

/* The cache */

static uint32_t *uncached(Run *run, const uint8_t *piece, size_t length, uint32_t *out) {
    return run->tables->rules->added_in_pieces ? around_added(run, piece, length, by_merging, PREFIX_NEVER, out)
                                               : by_merging(run, piece, length, false, out);
}

static uint32_t *through_long_slot(Run *run, const uint8_t *piece, size_t length, uint32_t *out) {
    if (length > LONG_BYTES) return uncached(run, piece, length, out);
    uint64_t words[(LONG_BYTES + 7) / 8] = {0}, hash = length;
    memcpy(words, piece, length);
    for (size_t at = 0; at < sizeof words / 8; at++) hash = (hash ^ hash >> 32 ^ words[at]) * GOLDEN;
    LongSlot *slot = &run->cache->longs[hash >> (64 - LONG_BITS)];
    if (slot->length == length && !memcmp(slot->key, words, LONG_BYTES)) {
        memcpy(out, slot->ids, sizeof slot->ids);
        return out + slot->count;
    }
    size_t count = uncached(run, piece, length, out) - out;
    if (count <= LONG_IDS && !run->failed) {
        slot->length = length, slot->count = count;
        memcpy(slot->key, words, LONG_BYTES);
        memcpy(slot->ids, out, count * sizeof *out);
    }
    return out + count;
}

#define LENGTH_SHIFT 56
#define COUNT_SHIFT 61
#define KEY_MASK (((uint64_t)1 << COUNT_SHIFT) - 1)

/* Make a piece's key, and return its pair of slots. A piece that is too long gets a key that no slot holds. */
static inline ShortSlot *short_slot(Run *run, const uint8_t *piece, size_t length, uint64_t key[2]) {
    static const uint64_t ones_then_zeros[4] = {UINT64_MAX, UINT64_MAX};
    uint64_t words[2], mask[2];
    length = least(length, SHORT_BYTES + 1);
    if (run->text_end - piece >= 16) {
        memcpy(words, piece, 16);
    } else {
        uint64_t padded[2] = {0};
        memcpy(padded, piece, length);
        memcpy(words, padded, 16);
    }
    memcpy(mask, (const uint8_t *)ones_then_zeros + 16 - length, 16);
    key[0] = words[0] & mask[0];
    key[1] = (words[1] & mask[1] & UINT64_MAX >> 8) | (uint64_t)length << LENGTH_SHIFT;
    return run->cache->shorts[(key[0] + key[1] * GOLDEN + (key[1] >> 32)) * GOLDEN >> (64 - SHORT_BITS)];
}

static inline bool holds(const ShortSlot *slot, const uint64_t key[2]) {
    return slot->key[0] == key[0] && (slot->key[1] & KEY_MASK) == key[1];
}

/* A new piece takes the second slot of its pair, and the first only when it comes again. So the many that
 * come once do not push out the common ones. */
static uint32_t *not_in_first(Run *run, const uint8_t *piece, size_t length, const uint64_t key[2],
                              ShortSlot *pair, uint32_t *out) {
    if (length > SHORT_BYTES) return through_long_slot(run, piece, length, out);
    ShortSlot found = pair[1];
    if (holds(&found, key)) {
        pair[1] = pair[0], pair[0] = found;
    } else if (!holds(pair, key)) {
        uint64_t count = uncached(run, piece, length, out) - out;
        if (run->failed) return out;
        ShortSlot *slot = pair + (pair->key[1] != 0);
        *slot = (ShortSlot){{key[0], key[1] | least(count, SHORT_IDS + 1) << COUNT_SHIFT}, {0}};
        memcpy(slot->ids, out, sizeof slot->ids);
        return out + count;
    }
    if (pair->key[1] >> COUNT_SHIFT > SHORT_IDS) return through_long_slot(run, piece, length, out);
    memcpy(out, pair->ids, sizeof pair->ids);
    return out + (pair->key[1] >> COUNT_SHIFT);
}

/* Cut text into pieces, and encode each through the cache. */
static uint32_t *by_pieces(Run *run, const uint8_t *text, size_t length, bool prefixed, uint32_t *out) {
    const Rules *rules = run->tables->rules;
    size_t edges[WINDOW_BYTES + 2], at = 1;
    uint64_t keys[WINDOW_BYTES + 1][2];
    ShortSlot *slots[WINDOW_BYTES + 1];
    edges[0] = 0;
    if (prefixed) {
        while (at < length && !rules->cuts[text[at - 1]][text[at]]) at++;
        out = by_merging(run, text, edges[0] = at++, true, out);
    }
    while (edges[0] < length) {
        size_t count = 0;
        for (size_t stop = least(at + WINDOW_BYTES, length); at < stop; at++) {
            edges[count + 1] = at;
            count += rules->cuts[text[at - 1]][text[at]] & 1;
        }
        if (at >= length) edges[++count] = length;
        for (size_t i = 0; i < count; i++)
            __builtin_prefetch(slots[i] = short_slot(run, text + edges[i], edges[i + 1] - edges[i], keys[i]));
        for (size_t i = 0; i < count; i++) {
            ShortSlot *slot = slots[i];
            if (holds(slot, keys[i]) && slot->key[1] >> COUNT_SHIFT <= SHORT_IDS) {
                memcpy(out, slot->ids, sizeof slot->ids);
                out += slot->key[1] >> COUNT_SHIFT;
            } else {
                out = not_in_first(run, text + edges[i], edges[i + 1] - edges[i], keys[i], slot, out);
            }
        }
        edges[0] = edges[count];
    }
    return out;
}

size_t bpe_room(const Tables *tables, size_t bytes) {
    /* A byte gives at most one id and one prefix, and a slot is copied whole. */
    return bytes * (tables->rules->prefix == PREFIX_NEVER ? 1 : 2) + LONG_IDS;
}

int bpe_encode(const Tables *tables, Cache *cache, const uint8_t *text, const int64_t *starts,
               size_t documents, uint32_t *ids, int64_t *ends) {
    Run run = {.tables = tables, .cache = cache, .text_end = text + starts[documents]};
    uint32_t *out = ids;
    ends[0] = 0;
    for (size_t i = 0; i < documents && !run.failed; i++) {
        const uint8_t *document = text + starts[i];
        size_t length = starts[i + 1] - starts[i];
        out = tables->rules->added_in_pieces
                  ? by_pieces(&run, document, length, false, out)
                  : around_added(&run, document, length, by_pieces, tables->rules->prefix, out);
        ends[i + 1] = out - ids;
    }
    free(run.tree);
    return run.failed ? -1 : 0;
}
