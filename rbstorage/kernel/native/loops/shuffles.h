/* Tables for the sparse and the packed body, in the versions that shuffle bytes by an index. Such a
 * version includes this file after shared.h, and calls `fill_shuffles` once. */

/* By a mask of 8 bytes: those bytes moved to the front, and back to their places. */
static uint8_t to_front[256][8], to_places[256][8];
/* By a group's widths: the bytes of each half that are in use side by side, and apart again. */
static uint8_t together[256][GROUP_BYTES], apart[256][GROUP_BYTES];
/* By its widths, a group's packed bytes; for invalid ones, more than a pair of groups can have. */
static uint8_t sizes[256];

LOOP void fill_shuffles(void) {
    memset(to_places, ZERO_BYTE, sizeof to_places);
    memset(apart, ZERO_BYTE, sizeof apart);
    for (unsigned mask = 0; mask < 256; mask++)
        for (uint8_t at = 0, count = 0; at < 8; at++)
            if (mask >> at & 1) {
                to_front[mask][count] = at;
                to_places[mask][at] = count++;
            }
    for (unsigned widths = 0; widths < 256; widths++) {
        unsigned low = widths & 15;
        sizes[widths] = are_valid(widths) ? (uint8_t)packed_bytes(widths) : 2 * GROUP_BYTES + 1;
        for (uint8_t at = 0; are_valid(widths) && at < sizes[widths]; at++) {
            together[widths][at] = (uint8_t)(at < low ? at : at - low + 8);
            apart[widths][together[widths][at]] = at;
        }
    }
}

/* A group's widths, from a bit for each byte of its transposed halves that is not zero. */
LOOP unsigned widths_for(unsigned used) {
    unsigned low = 31 - (unsigned)__builtin_clz((used & 255) * 2 + 1);
    return low | (31 - (unsigned)__builtin_clz((used >> 8) * 2 + 1)) << 4;
}
