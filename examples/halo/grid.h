/* One rank's block of a periodic cube, and a 27-point diffusion stencil on it. */
#ifndef GRID_H
#define GRID_H

#include <stddef.h>
#include <stdint.h>

#define DIRECTIONS 26

typedef struct {
    /* The cube's side; the block's first cell in it, and its extent. */
    int side, origin[3], extent[3];
    /* With a layer of ghost cells. */
    double *now, *next;
    /* The cells that travel in each direction, and in all of them. */
    size_t counts[DIRECTIONS], total;
    /* Where `pack` writes, and where `finish_step` finds what travelled in each direction. */
    double *packed;
    const double *arrived[DIRECTIONS];
    /* The largest change of a cell in the last step. */
    double change;
} grid_t;

/* The step along `axis`, from -1 to 1, of a direction. */
int component(int direction, int axis);
void grid_init(grid_t *grid, int side, const int ranks[3], const int place[3]);

/* The kernels of a step, in order. Each takes the grid. */
void pack(void *grid);
void update_interior(void *grid);
void finish_step(void *grid);

/* Depends on every bit of every cell and on its place in the cube. The blocks' checksums add up. */
uint64_t checksum(const grid_t *grid);

#endif
