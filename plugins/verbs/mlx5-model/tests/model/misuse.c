/* Writes to itself through the NIC's own rings, with the fault that its argument names. */
#include <infiniband/mlx5dv.h>
#include <unistd.h>

static const char *fault;

static int has(const char *name) { return !strcmp(fault, name); }

static void connect_to_itself(struct ibv_qp *qp) {
    struct ibv_qp_attr a = {.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                            .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .timeout = 14,
                            .rnr_retry = 7, .max_rd_atomic = 1, .ah_attr = {.dlid = 7, .port_num = 1}};
    a.qp_state = IBV_QPS_INIT;
    if (!has("skipped state"))
        ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
                                  | (has("missing attribute") ? 0 : IBV_QP_PKEY_INDEX));
    a.qp_state = IBV_QPS_RTR;
    ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN
                              | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    a.qp_state = IBV_QPS_RTS;
    if (!has("early post"))
        ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT
                                  | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

static void write_word(struct ibv_qp *qp, struct mlx5dv_qp *ring, struct ibv_mr *mr, uint16_t index) {
    struct request {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_raddr_seg remote;
        struct mlx5_wqe_data_seg data;
        char padding[16];
    } *request = (struct request *)ring->sq.buf + index % ring->sq.wqe_cnt;
    uintptr_t base = (uintptr_t)mr->addr;
    mlx5dv_set_ctrl_seg(&request->control, index, MLX5_OPCODE_RDMA_WRITE, has("index"), qp->qp_num,
                        MLX5_WQE_CTRL_CQ_UPDATE, 3, 0, 0);
    request->remote.raddr = htobe64(base + 8);
    request->remote.rkey = htobe32(has("remote key") ? mr->lkey : mr->rkey);
    mlx5dv_set_data_seg(&request->data, has("range") ? 17 : 8, has("local key") ? mr->rkey : mr->lkey, base);
    uint16_t filled = index + 1 - has("no record") + has("send overrun") * ring->sq.wqe_cnt;
    /* Each of these stores releases what the NIC reads after it has seen it. */
    __atomic_store_n(&ring->dbrec[MLX5_SND_DBR], htobe32(filled), __ATOMIC_RELEASE);
    __atomic_store_n((uint64_t *)ring->bf.reg, *(uint64_t *)request, __ATOMIC_RELEASE);
}

int main(int count, char **arguments) {
    fault = arguments[count - 1];
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    static uint64_t words[2] = {42};
    struct ibv_mr *mr = (ibv_reg_mr)(pd, words, 16, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_cq *cq = ibv_create_cq(context, 3, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 4, .max_send_sge = 1}});
    struct mlx5dv_qp requests = {0};
    struct mlx5dv_cq entries = {0};
    mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {qp, &requests}, .cq = {cq, &entries}},
                    MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ);
    connect_to_itself(qp);
    if (has("library poll"))
        ibv_poll_cq(cq, 1, &(struct ibv_wc){0});
    if (has("arm without record"))
        *(uint64_t *)((char *)entries.cq_uar + MLX5_CQ_DOORBELL) = htobe64(1ul << 32 | entries.cqn);
    for (uint32_t index = 0; index < 20; index++) {
        write_word(qp, &requests, mr, index);
        struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)entries.buf + index % entries.cqe_cnt;
        while (__atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE) != (index / entries.cqe_cnt & 1))
            usleep(100);
        if (!has("completion overrun"))
            *entries.dbrec = htobe32(index + 1);
    }
    ibv_destroy_qp(qp);
    ibv_destroy_srq(srq);
    ibv_destroy_cq(cq);
    if (!has("leaked region"))
        ibv_dereg_mr(mr);
    if (!has("leaked domain"))
        ibv_dealloc_pd(pd);
    ibv_close_device(context);
    return words[1] != 42;
}
