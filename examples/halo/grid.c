#include "grid.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "stream.h"

/* Cells from `low` up to, and without, `high`. Ghost cells lie at -1 and at the extent. */
typedef struct {
    int low[3], high[3];
} box_t;

#define FOR_CELLS(box)                                   \
    for (int z = (box).low[2]; z < (box).high[2]; z++)     \
        for (int y = (box).low[1]; y < (box).high[1]; y++) \
            for (int x = (box).low[0]; x < (box).high[0]; x++)

int component(int direction, int axis) {
    static const int WEIGHTS[3] = {1, 3, 9};
    /* The thirteenth of the 27 would be the block itself. */
    return (direction + (direction >= 13)) / WEIGHTS[axis] % 3 - 1;
}

static size_t at(const grid_t *grid, int x, int y, int z) {
    return ((size_t)(z + 1) * (grid->extent[1] + 2) + (y + 1)) * (grid->extent[0] + 2) + (x + 1);
}

static uint64_t place_in_cube(const grid_t *grid, int x, int y, int z) {
    const int *origin = grid->origin;
    return ((uint64_t)(origin[2] + z) * grid->side + origin[1] + y) * grid->side + origin[0] + x;
}

static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* The block without its outer `depth` layers. */
static box_t inside(const grid_t *grid, int depth) {
    const int *extent = grid->extent;
    return (box_t){{depth, depth, depth}, {extent[0] - depth, extent[1] - depth, extent[2] - depth}};
}

/* The cells that leave in a direction, or the ghost cells that take what arrives in it. */
static box_t border(const grid_t *grid, int direction, bool is_ghost) {
    box_t box = inside(grid, 0);
    for (int axis = 0; axis < 3; axis++) {
        int step = component(direction, axis), extent = grid->extent[axis];
        if (step == 0) continue;
        box.low[axis] = is_ghost ? (step > 0 ? -1 : extent) : (step > 0 ? extent - 1 : 0);
        box.high[axis] = box.low[axis] + 1;
    }
    return box;
}

void grid_init(grid_t *grid, int side, const int ranks[3], const int place[3]) {
    size_t cells = 1;
    *grid = (grid_t){.side = side};
    for (int axis = 0; axis < 3; axis++) {
        grid->origin[axis] = side * place[axis] / ranks[axis];
        grid->extent[axis] = side * (place[axis] + 1) / ranks[axis] - grid->origin[axis];
        if (grid->extent[axis] < 1) die("dividing the cube", "it is too small for this many ranks");
        cells *= (size_t)grid->extent[axis] + 2;
    }
    grid->now = calloc(cells, sizeof(double)), grid->next = calloc(cells, sizeof(double));
    if (!grid->now || !grid->next) die("allocating the grid", "out of memory");
    box_t block = inside(grid, 0);
    FOR_CELLS(block) grid->now[at(grid, x, y, z)] = (double)(mix(place_in_cube(grid, x, y, z) + 1) % 1000);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        box_t box = border(grid, direction, false);
        FOR_CELLS(box) grid->counts[direction]++;
        grid->total += grid->counts[direction];
    }
}

void pack(void *argument) {
    grid_t *grid = argument;
    double *out = grid->packed;
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        box_t box = border(grid, direction, false);
        FOR_CELLS(box) *out++ = grid->now[at(grid, x, y, z)];
    }
}

/* The order of the sum is fixed, so the result does not depend on how the cube is divided. */
static void update(grid_t *grid, int x, int y, int z) {
    double sum = 0, old = grid->now[at(grid, x, y, z)];
    for (int k = -1; k <= 1; k++)
        for (int j = -1; j <= 1; j++)
            for (int i = -1; i <= 1; i++) sum += grid->now[at(grid, x + i, y + j, z + k)];
    double value = sum / 27, change = value > old ? value - old : old - value;
    grid->next[at(grid, x, y, z)] = value;
    if (change > grid->change) grid->change = change;
}

void update_interior(void *argument) {
    grid_t *grid = argument;
    box_t interior = inside(grid, 1);
    grid->change = 0;
    FOR_CELLS(interior) update(grid, x, y, z);
}

void finish_step(void *argument) {
    grid_t *grid = argument;
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        const double *in = grid->arrived[direction];
        box_t ghosts = border(grid, direction, true);
        FOR_CELLS(ghosts) grid->now[at(grid, x, y, z)] = *in++;
    }
    box_t block = inside(grid, 0);
    FOR_CELLS(block) {
        bool is_on_edge = x == 0 || y == 0 || z == 0;
        if (is_on_edge || x + 1 == block.high[0] || y + 1 == block.high[1] || z + 1 == block.high[2])
            update(grid, x, y, z);
    }
    double *old = grid->now;
    grid->now = grid->next, grid->next = old;
}

uint64_t checksum(const grid_t *grid) {
    uint64_t sum = 0, bits;
    box_t block = inside(grid, 0);
    FOR_CELLS(block) {
        memcpy(&bits, &grid->now[at(grid, x, y, z)], sizeof bits);
        sum += mix(bits ^ mix(place_in_cube(grid, x, y, z)));
    }
    return sum;
}
