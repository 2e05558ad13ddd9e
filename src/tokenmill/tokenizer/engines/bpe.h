/* SentencePiece-style BPE on UTF-8, with no Python in it. bpe_tables.py makes the tables.
 *
 * Text is cut wherever no token can reach across, which leaves pieces of a few bytes. Nearly every piece
 * is then found in a cache, and only the others are merged. A space stands for U+2581 throughout, so the
 * text is never copied.
 *
 * Whatever the tables and the text hold, nothing is read or written out of bounds, and every loop ends.
 */
#ifndef TOKENMILL_BPE_H
#define TOKENMILL_BPE_H

#include <stddef.h>
#include <stdint.h>

/* Raise it when the tables change their meaning. bpe_tables.py has the same number. */
#define LAYOUT 1

/* A map from two numbers to a third, by linear probing. A slot packs all three, and 0 is an empty one. */
#define FIELD_BITS 21
#define NONE ((1u << FIELD_BITS) - 1)
#define MOST_PROBES 256
#define GOLDEN 0x9E3779B97F4A7C15u

/* When a U+2581 goes before a stretch of text between added tokens. */
enum { PREFIX_NEVER, PREFIX_ALWAYS, PREFIX_IF_MISSING, PREFIX_FIRST_IF_MISSING };

/* What an added token has beside its id. One that stays text still hides those that overlap it. */
enum { STRIPS_LEFT = 1 << FIELD_BITS, STRIPS_RIGHT = 2 << FIELD_BITS, STAYS_TEXT = 4 << FIELD_BITS };

typedef struct {
    const uint64_t *slots;
    size_t mask;
} Map;

typedef struct {
    uint32_t prefix;
    uint32_t added_in_pieces; /* added tokens change nothing around them, so they are cached like words */
    uint32_t byte_ids[256];
    uint32_t ascii_ids[128];
    uint8_t starts_added[256];
    uint8_t cuts[256][256]; /* 1 where no token spans the two bytes */
} Rules;

typedef struct {
    const Rules *rules;
    Map characters; /* (0, code point) to id */
    Map ranks;      /* (left id, right id) to rank */
    Map trie;       /* (node, byte) to node, for the added tokens. The root is 0 */
    const uint32_t *merged, *added; /* the id by rank; the id and flags by node */
    size_t merge_count, node_count;
} Tables;

#define SHORT_BYTES 15
#define SHORT_IDS 4
#define SHORT_BITS 18
#define LONG_BYTES 46
#define LONG_IDS 20
#define LONG_BITS 15

typedef struct {
    uint64_t key[2]; /* the piece, padded with zeros. The top byte holds its length and its count of ids */
    uint32_t ids[SHORT_IDS]; /* where there are more, a long slot has them */
} ShortSlot;

typedef struct {
    uint8_t length, count, key[LONG_BYTES];
    uint32_t ids[LONG_IDS];
} LongSlot;

/* A piece has a fixed place, so it never grows. It starts as zeros, and serves one thread and one set of tables. */
typedef struct {
    ShortSlot shorts[1 << SHORT_BITS][2];
    LongSlot longs[1 << LONG_BITS];
} Cache;

/* How many ids `bpe_encode` needs room for. It leaves the pages that it does not need untouched. */
size_t bpe_room(const Tables *tables, size_t bytes);

/* Encode document i, text[starts[i] .. starts[i + 1]), as ids[ends[i] .. ends[i + 1]).
 * Returns 0, or -1 for lack of memory. */
int bpe_encode(const Tables *tables, Cache *cache, const uint8_t *text, const int64_t *starts,
               size_t documents, uint32_t *ids, int64_t *ends);

#endif
