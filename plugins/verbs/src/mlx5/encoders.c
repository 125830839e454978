/* Builds work requests with the encoders and structs of mlx5dv.h, for encoding_tests.rs. Each line
 * of input has a kind and 12 numbers, and each line of output the request's bytes. */
#include <infiniband/mlx5dv.h>
#include <inttypes.h>
#include <stdio.h>

static _Alignas(64) uint8_t bytes[512];
static size_t length;

static void *add(size_t size) { return bytes + (length += size) - size; }

enum { PAIR, INDEX, SIGNALLED, IMMEDIATE, REMOTE, RKEY, FIRST, SECOND, ADDRESS, LENGTH, INLINE, TARGET };

static void add_payload(const uint64_t *n, const uint8_t *header) {
    if (n[INLINE]) {
        struct mlx5_wqe_inl_data_seg *inlined = add((4 + n[INLINE] + 15) / 16 * 16);
        inlined->byte_count = htobe32(n[INLINE] | MLX5_INLINE_SEG);
        for (size_t at = 0; at < n[INLINE]; at++)
            ((uint8_t *)(inlined + 1))[at] = header ? header[at] : at * 7 + 1;
    }
    if (n[LENGTH])
        mlx5dv_set_data_seg(add(sizeof(struct mlx5_wqe_data_seg)), n[LENGTH], ~n[RKEY], n[ADDRESS]);
}

static uint8_t add_segments(char kind, const uint64_t *n) {
    if (kind == 's' || kind == 'i') {
        add_payload(n, NULL);
        return kind == 's' ? MLX5_OPCODE_SEND : MLX5_OPCODE_SEND_IMM;
    }
    if (kind == 'z') {
        struct {
            struct ibv_tmh tag;
            struct ibv_rvh source;
        } headers = {{.opcode = IBV_TMH_RNDV, .app_ctx = htobe32(n[IMMEDIATE]), .tag = htobe64(n[FIRST])},
                     {.va = htobe64(n[REMOTE]), .rkey = htobe32(n[RKEY]), .len = htobe32(n[SECOND])}};
        add_payload(n, (const uint8_t *)&headers);
        return MLX5_OPCODE_SEND;
    }
    if (kind >= '0' && kind <= '2') {
        struct mlx5_wqe_tm_seg *list = add(sizeof *list);
        *list = (struct mlx5_wqe_tm_seg){.opcode = (kind - '0') << 4, .flags = 0xc0,
                                         .sw_cnt = htobe16(n[IMMEDIATE])};
        if (kind != '0')
            list->index = htobe16(n[REMOTE]);
        if (kind == '1') {
            list->append_tag = htobe64(n[FIRST]);
            list->append_mask = htobe64(n[SECOND]);
            add_payload(n, NULL);
        }
        return MLX5_OPCODE_TAG_MATCHING;
    }
    struct mlx5_wqe_raddr_seg *remote = add(sizeof *remote);
    *remote = (struct mlx5_wqe_raddr_seg){.raddr = htobe64(n[REMOTE]), .rkey = htobe32(n[RKEY])};
    if (kind == 'a' || kind == 'c') {
        struct mlx5_wqe_atomic_seg *atomic = add(sizeof *atomic);
        atomic->swap_add = htobe64(kind == 'a' ? n[FIRST] : n[SECOND]);
        atomic->compare = htobe64(kind == 'a' ? 0 : n[FIRST]);
    }
    add_payload(n, NULL);
    return kind == 'w'   ? MLX5_OPCODE_RDMA_WRITE
           : kind == 'r' ? MLX5_OPCODE_RDMA_READ
           : kind == 'a' ? MLX5_OPCODE_ATOMIC_FA
                         : MLX5_OPCODE_ATOMIC_CS;
}

int main(void) {
    for (char kind; scanf(" %c", &kind) == 1; puts("")) {
        uint64_t n[TARGET + 1];
        for (int at = 0; at <= TARGET; at++)
            if (scanf("%" SCNu64, &n[at]) != 1)
                return 1;
        memset(bytes, 0, sizeof bytes);
        length = 0;
        struct mlx5_wqe_ctrl_seg *control = add(sizeof *control);
        uint8_t mac[6] = {9, 10, 11, 12, 13, 14}, gid[16];
        for (int at = 0; at < 16; at++)
            gid[at] = 21 + at;
        if (n[TARGET])
            mlx5dv_set_dgram_seg(add(sizeof(struct mlx5_wqe_datagram_seg)), ~n[REMOTE], n[TARGET], 1,
                                 1, 2, 0x0304, mac, 15, 16, 0x11121314, gid);
        uint8_t opcode = add_segments(kind, n);
        mlx5dv_set_ctrl_seg(control, n[INDEX], opcode, 0, n[PAIR],
                            n[SIGNALLED] ? MLX5_WQE_CTRL_CQ_UPDATE : 0, length / 16, 0,
                            kind == 'i' ? n[IMMEDIATE] : 0);
        for (size_t at = 0; at < length; at++)
            printf("%02x", bytes[at]);
    }
}
