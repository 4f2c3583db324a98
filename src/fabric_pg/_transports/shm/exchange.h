/* One collective call as steps on a segment. It can stop at any wait, and go on later on any thread.
 *
 * A peer's header decides only whether to go on, for how many rounds, and which of two fixed layouts its slot has.
 * Every length and address comes from this member's own script.
 */
#pragma once

#include "folds.h"
#include "segment.h"

/* The first `length` bytes of one of the call's buffers. */
typedef struct {
    size_t buffer, length;
} Piece;

typedef enum { MOVE, ALL_REDUCE, REDUCE, REDUCE_SCATTER } Pattern;

/* All of a call but its number and its addresses. */
typedef struct {
    /* What the members must agree on. The balances must add up to zero. */
    uint64_t digest, balance;
    Pattern pattern;
    /* NULL for a MOVE. With one, all of `receives` is the same piece. */
    const Fold *fold;
    /* By member. */
    Piece *sends, *receives;
    /* The rest is set by `script_complete`. */
    uint32_t packing, rounds;
    /* With `ONE_FOR_ALL`, what the others get. */
    Piece common;
} Script;

typedef struct {
    const Script *script;
    unsigned char *const *buffers;
    uint64_t number;
    uint32_t round, rounds;
    bool is_published;
    unsigned char packings[MOST_MEMBERS];
} Exchange;

/* Returns false for pieces that make no sense. */
bool script_complete(Script *script, size_t rank, size_t size);

void exchange_begin(Exchange *exchange, const Script *script, unsigned char *const *buffers, uint64_t number);
/* Lets the current step's data set out, unless it has. */
void exchange_publish(Exchange *exchange, Segment *segment);
/* After DONE or DISAGREED, all members are ready for the next call. */
Status exchange_advance(Exchange *exchange, Segment *segment, int64_t deadline);
