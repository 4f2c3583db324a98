#include "exchange.h"

#include <string.h>

#include "copies.h"

enum {
    /* The slot holds a part of one piece, which all takers read. */
    ONE_FOR_ALL = 1,
    /* It has a stripe for each member, with a part of that member's piece. */
    ONE_EACH,
    /* A large `all_reduce`, in which each member folds one stripe of every round. Its own stripe holds its result of
     * the round before, so that the two halves of the work need one wait between them. */
    SHARED_OUT,
};

/* From here, the less folding that each member does is worth one more step. */
enum { SHARED_OUT_BYTES = 32 << 10 };
/* A piece of this size will not be found in the cache anyway. */
enum { UNCACHED_BYTES = 8 << 20 };
enum { LINE = 64 };

static size_t stripe_of(size_t size) { return SLOT_BYTES / size / LINE * LINE; }

static size_t width_of(uint32_t packing, size_t size) { return packing == ONE_EACH ? stripe_of(size) : SLOT_BYTES; }

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/* How much of `length` lies in the window of `width` bytes from `start`. */
static size_t within(size_t length, size_t start, size_t width) {
    return start >= length ? 0 : length - start < width ? length - start : width;
}

static uint64_t hash_piece(size_t giver, size_t taker, size_t length) {
    uint64_t x = (giver * MOST_MEMBERS + taker + 1) * 0x9e3779b97f4a7c15u ^ length;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93u;
    return length ? (x ^ x >> 32) * 0xd6e8feb86659fd93u : 0;
}

static bool fits_fold(const Script *script, size_t rank, size_t size) {
    const Piece total = script->receives[rank];
    for (size_t member = 0; member < size; member++) {
        const Piece give = script->sends[member], take = script->receives[member];
        if (take.buffer != total.buffer || take.length != total.length) return false;
        if (script->pattern == ALL_REDUCE && (give.buffer != total.buffer || give.length != total.length)) return false;
    }
    return script->sends[rank].length == total.length && total.length % script->fold->width == 0;
}

bool script_complete(Script *script, size_t rank, size_t size) {
    const size_t own = script->receives[rank].length;
    if (script->fold && !fits_fold(script, rank, size)) return false;
    if (own && own != script->sends[rank].length) return false;
    size_t longest = 0;
    script->packing = script->pattern == REDUCE_SCATTER ? ONE_EACH : ONE_FOR_ALL;
    script->common = (Piece){0, 0};
    for (size_t member = 0; member < size; member++) {
        const Piece piece = script->sends[member];
        if (member == rank) continue;
        /* The giver adds and the taker subtracts, so the members' sum is zero if all lengths match. */
        script->balance += hash_piece(rank, member, piece.length);
        script->balance -= hash_piece(member, rank, script->receives[member].length);
        if (!piece.length) continue;
        if (longest && (piece.buffer != script->common.buffer || piece.length != longest)) script->packing = ONE_EACH;
        if (piece.length > longest) script->common = piece, longest = piece.length;
    }
    size_t rounds = divide_up(longest, width_of(script->packing, size));
    if (script->pattern == ALL_REDUCE && own >= SHARED_OUT_BYTES) {
        script->packing = SHARED_OUT;
        rounds = divide_up(own, stripe_of(size) * size) + 1;
    }
    script->rounds = rounds ? (uint32_t)rounds : 1;
    return rounds <= UINT32_MAX;
}

void exchange_begin(Exchange *exchange, const Script *script, unsigned char *const *buffers, uint64_t number) {
    exchange->script = script;
    exchange->buffers = buffers;
    exchange->number = number;
    exchange->round = 0;
    exchange->rounds = script->rounds;
    exchange->is_published = false;
}

/* Some bytes of one of this member's buffers. Without any, `start` is NULL. */
typedef struct {
    unsigned char *start;
    size_t length;
} Span;

static Span window(const Exchange *exchange, Piece piece, size_t start, size_t width) {
    const size_t length = within(piece.length, start, width);
    return (Span){length ? exchange->buffers[piece.buffer] + start : NULL, length};
}

/* With `SHARED_OUT`, what `member` folds in a round. The last round is shared out evenly too. */
static Span share_of(const Exchange *exchange, const Segment *segment, size_t member, size_t round) {
    const size_t width = stripe_of(segment->size) * segment->size, start = round * width;
    const Piece total = exchange->script->common;
    const size_t share = divide_up(within(total.length, start, width), segment->size * LINE) * LINE;
    return window(exchange, total, start + member * share, share);
}

static void copy_out(unsigned char *target, Span source) {
    if (source.length) memcpy(target, source.start, source.length);
}

static void copy_in(Span target, const unsigned char *source) {
    if (target.length) memcpy(target.start, source, target.length);
}

static void deliver(Piece whole, Span target, const unsigned char *source) {
    if (target.length && whole.length >= UNCACHED_BYTES)
        copy_past_cache(target.start, source, target.length);
    else
        copy_in(target, source);
}

static void fill_slot(const Exchange *exchange, Segment *segment) {
    const Script *script = exchange->script;
    const size_t round = exchange->round, stripe = stripe_of(segment->size);
    Slot *slot = next_slot(segment);
    if (script->packing == ONE_FOR_ALL)
        copy_out(slot->data, window(exchange, script->common, round * SLOT_BYTES, SLOT_BYTES));
    for (size_t member = 0; script->packing != ONE_FOR_ALL && member < segment->size; member++) {
        if (member == segment->rank) continue;
        Span part = script->packing == ONE_EACH ? window(exchange, script->sends[member], round * stripe, stripe)
                                                : share_of(exchange, segment, member, round);
        copy_out(slot->data + member * stripe, part);
    }
    if (round == 0)
        slot->header = (Header){script->rounds, script->packing, 0, script->digest ^ exchange->number, script->balance};
}

/* Whether a peer that agrees on the call also has a layout that we can read, and enough rounds to fill our piece. */
static bool is_sound(const Script *script, const Header *header, size_t member, size_t size) {
    const bool is_known = script->fold ? header->packing == script->packing
                                       : header->packing == ONE_FOR_ALL || header->packing == ONE_EACH;
    if (script->pattern == ALL_REDUCE) return is_known && header->rounds == script->rounds;
    return is_known && header->rounds >= divide_up(script->receives[member].length, width_of(header->packing, size));
}

/* All members read the same headers, and so come to the same verdict. */
static Status check_headers(Exchange *exchange, Segment *segment) {
    const Script *script = exchange->script;
    uint64_t balance = script->balance;
    size_t unsound = segment->size;
    for (size_t member = 0; member < segment->size; member++) {
        if (member == segment->rank) continue;
        /* Read once: what is checked is what is used. */
        const Header header = *(volatile Header *)&slot_of(segment, member)->header;
        if (header.digest != (script->digest ^ exchange->number)) return DISAGREED;
        if (!is_sound(script, &header, member, segment->size)) unsound = member;
        if (header.rounds > exchange->rounds) exchange->rounds = header.rounds;
        exchange->packings[member] = (unsigned char)header.packing;
        balance += header.balance;
    }
    segment->awaited = unsound;
    return balance ? DISAGREED : unsound < segment->size ? CORRUPT : DONE;
}

static void take_shares(const Exchange *exchange, Segment *segment) {
    const size_t rank = segment->rank, round = exchange->round, stripe = stripe_of(segment->size);
    const Span own = share_of(exchange, segment, rank, round);
    const void *parts[MOST_MEMBERS];
    for (size_t member = 0; member < segment->size; member++) {
        const unsigned char *data = slot_of(segment, member)->data;
        parts[member] = member == rank ? own.start : data + rank * stripe;
        if (round && member != rank) copy_in(share_of(exchange, segment, member, round - 1), data + member * stripe);
    }
    if (own.length) fold_bytes(exchange->script->fold, own.start, parts, segment->size, own.length);
    copy_out(next_slot(segment)->data + rank * stripe, own);
}

/* Where `member` has put this round's part of our piece, and how much of it goes in a round. */
static const unsigned char *find_part(const Exchange *exchange, const Segment *segment, size_t member, size_t *width) {
    *width = width_of(exchange->packings[member], segment->size);
    return slot_of(segment, member)->data + (exchange->packings[member] == ONE_EACH ? segment->rank * *width : 0);
}

static void take_pieces(const Exchange *exchange, const Segment *segment) {
    const Script *script = exchange->script;
    for (size_t member = 0, width; member < segment->size; member++) {
        if (member == segment->rank) continue;
        const unsigned char *part = find_part(exchange, segment, member, &width);
        const Piece piece = script->receives[member];
        deliver(piece, window(exchange, piece, exchange->round * width, width), part);
    }
}

static void fold_pieces(const Exchange *exchange, const Segment *segment) {
    const Script *script = exchange->script;
    const void *parts[MOST_MEMBERS];
    size_t width = 0;
    for (size_t member = 0; member < segment->size; member++)
        if (member != segment->rank) parts[member] = find_part(exchange, segment, member, &width);
    const Span total = window(exchange, script->receives[segment->rank], exchange->round * width, width);
    parts[segment->rank] = window(exchange, script->sends[segment->rank], exchange->round * width, width).start;
    if (total.length) fold_bytes(script->fold, total.start, parts, segment->size, total.length);
}

/* A share in each round, so that no step is long. */
static void keep_own_piece(const Exchange *exchange, size_t rank) {
    const Piece give = exchange->script->sends[rank], take = exchange->script->receives[rank];
    const size_t width = divide_up(take.length, exchange->rounds), start = exchange->round * width;
    const Span target = window(exchange, take, start, width), source = window(exchange, give, start, width);
    if (target.start != source.start) deliver(take, target, source.start);
}

void exchange_publish(Exchange *exchange, Segment *segment) {
    if (exchange->is_published) return;
    fill_slot(exchange, segment);
    segment_publish(segment);
    exchange->is_published = true;
}

Status exchange_advance(Exchange *exchange, Segment *segment, int64_t deadline) {
    const Script *script = exchange->script;
    while (true) {
        exchange_publish(exchange, segment);
        Status status = segment_await(segment, deadline);
        if (status == DONE && exchange->round == 0) status = check_headers(exchange, segment);
        if (status != DONE) return status;
        if (script->packing == SHARED_OUT) {
            take_shares(exchange, segment);
        } else if (script->fold) {
            fold_pieces(exchange, segment);
        } else {
            take_pieces(exchange, segment);
            keep_own_piece(exchange, segment->rank);
        }
        if (++exchange->round == exchange->rounds) return DONE;
        exchange->is_published = false;
        if (now() >= deadline) return PENDING;
    }
}
