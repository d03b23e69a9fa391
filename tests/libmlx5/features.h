/* The second set of vectors, as a part of vectors.c: UC, DC, window binds and unusual requests. */

static void feature_sends(void)
{
#define UC .type = IBV_QPT_UC
#define DC(path) .type = IBV_QPT_DRIVER, .ah = &path
#define BIND(flags, access) IBV_WR_BIND_MW, flags, LENS(4096), .rights = access
    enum { R = IBV_ACCESS_REMOTE_READ, W = IBV_ACCESS_REMOTE_WRITE, A = IBV_ACCESS_REMOTE_ATOMIC };
    static const struct send_case cases[] = {
        {"uc_send", UC, ONE(SEND, SIG, LENS(8))},
        {"uc_send_imm_inline", UC, ONE(IBV_WR_SEND_WITH_IMM, SIG | INL, LENS(60))},
        {"uc_write", UC, ONE(WRITE, 0, LENS(10, 20, 30))},
        {"uc_write_imm", UC, ONE(IBV_WR_RDMA_WRITE_WITH_IMM, SIG | IBV_SEND_SOLICITED, LENS(4096))},
        {"uc_bind", UC, ONE(BIND(SIG, W))},
        {"bind_read", ONE(BIND(SIG, R))},
        {"bind_write", ONE(BIND(SIG, W))},
        {"bind_atomic", ONE(BIND(0, A))},
        {"bind_wrap_after_control", .start = 31, ONE(BIND(SIG, R | W | A))},
        {"bind_wrap_after_context", .start = 30, ONE(BIND(SIG, R | W))},
        {"bind_then_send", .count = 3, .wr = {{BIND(0, W)}, {SEND, 0, LENS(8)}, {SEND, SIG, LENS(8)}}},
        {"bind_then_fenced_send", .count = 2, .wr = {{BIND(0, W)}, {SEND, SIG | IBV_SEND_FENCE, LENS(8)}}},
        {"bind_then_local_inv", .count = 2, .wr = {{BIND(0, W)}, {IBV_WR_LOCAL_INV, SIG}}},
        {"dc_send", DC(ib), ONE(SEND, SIG, LENS(8))},
        {"dc_send_no_sge", DC(ib), ONE(SEND, SIG)},
        {"dc_send_imm_inline", DC(ib_grh), ONE(IBV_WR_SEND_WITH_IMM, SIG | INL, LENS(20))},
        {"dc_send_inv", DC(ib), ONE(IBV_WR_SEND_WITH_INV, SIG, LENS(8))},
        {"dc_write", DC(roce), ONE(WRITE, SIG, LENS(4096))},
        {"dc_write_imm_inline", DC(roce), ONE(IBV_WR_RDMA_WRITE_WITH_IMM, SIG | INL, LENS(200))},
        {"dc_read", DC(ib_rate), ONE(READ, SIG | IBV_SEND_FENCE, LENS(10, 20, 30, 40))},
        {"dc_cas", DC(ib), ONE(IBV_WR_ATOMIC_CMP_AND_SWP, SIG, LENS(8))},
        {"dc_faa", DC(roce), ONE(IBV_WR_ATOMIC_FETCH_AND_ADD, SIG, LENS(8))},
        {"dc_wrap_remote_address", DC(roce), .start = 31, ONE(WRITE, SIG, LENS(8))},
        {"dc_batch", DC(ib), .count = 2, .wr = {{WRITE, 0, LENS(8)}, {READ, SIG, LENS(8)}}},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        /* Only the newer API can name a DC target. */
        if (cases[i].type != IBV_QPT_DRIVER)
            send_vector(&cases[i], false);
        send_vector(&cases[i], true);
    }
}

/* Prints one input of the latest command. Its first `varying` bytes are an address, and handles vary too. */
static void print_input(const char *key, unsigned id, size_t varying, size_t first_handle, size_t handles)
{
    __typeof__(shim_last_input) *get = dlsym(RTLD_DEFAULT, "shim_last_input");
    CHECK(get);
    struct shim_request a = *get(id), b = a;
    for (size_t i = 0; i < a.len; i++)
        if (i < varying || (i >= first_handle && i < first_handle + 4 * handles))
            b.bytes[i] ^= 0xff;
    hex(key, a.bytes, b.bytes, a.len);
}

static void memory_requests(struct ibv_pd *pd)
{
    const unsigned rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    static const struct { const char *name; unsigned mode; } modes[] = {
        {"pinned", 0}, {"on_demand", IBV_ACCESS_ON_DEMAND}, {"relaxed_ordering", IBV_ACCESS_RELAXED_ORDERING}};
    for (size_t i = 0; i < COUNT(modes); i++) {
        CHECK(ibv_reg_mr(pd, (void *)LOCAL, 70000, rights | IBV_ACCESS_MW_BIND | modes[i].mode));
        printf("{\"kind\":\"reg_mr\",\"name\":\"%s\",\"addr\":\"%#llx\",\"length\":70000", modes[i].name, LOCAL);
        print_input("request", 0, 8, 32, 1);
        puts("}");
    }

    CHECK(ibv_reg_dmabuf_mr(pd, 0x10064, 70000, LOCAL + 0xf064, 77, rights));
    printf("{\"kind\":\"reg_dmabuf_mr\"");
    static const char *const attributes[] = {"offset", "length", "iova", "fd", "access"};
    for (unsigned i = 0; i < COUNT(attributes); i++)
        print_input(attributes[i], 2 + i, 0, 0, 0);
    puts("}");

    CHECK(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
    printf("{\"kind\":\"alloc_mw\"");
    print_input("request", 0, 8, 8, 1);
    puts("}");
}

static void queue_requests(struct ibv_pd *pd)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {3, 1, 0}});
    struct ibv_qp_init_attr_ex qp = {.send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_DRIVER,
                                     .pd = pd, .comp_mask = IBV_QP_INIT_ATTR_PD};
    CHECK(mlx5dv_create_qp(pd->context, &qp, &(struct mlx5dv_qp_init_attr){
        .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
        .dc_init_attr = {.dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = DC_KEY}}));
    printf("{\"kind\":\"create_dct\",\"dc_key\":\"%#llx\"", DC_KEY);
    print_driver_request(false);

    /* The kernel's bits for cross-channel, managed send and managed receive. libibverbs has no names for them. */
    enum { MANAGED = 1 << 2 | 1 << 3 | 1 << 4 };
    __typeof__(shim_refuse_qp_method) *refuse = dlsym(RTLD_DEFAULT, "shim_refuse_qp_method");
    CHECK(refuse);
    refuse();
    qp = (struct ibv_qp_init_attr_ex){
        .send_cq = cq, .recv_cq = cq, .cap = {16, 8, 2, 1, 28}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .pd = pd,
        .create_flags = MANAGED, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS};
    bool takes_managed = ibv_create_qp_ex(pd->context, &qp);
    /* So the write command is shown with a flag that it does know. */
    qp.cap = (struct ibv_qp_cap){16, 8, 2, 1, 28};
    qp.create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
    CHECK(ibv_create_qp_ex(pd->context, &qp));
    printf("{\"kind\":\"create_qp_by_write\",\"takes_managed\":%s,\"create_flags\":%u", boolean(takes_managed),
           qp.create_flags);
    print_input("request", 0, 8, 8, 3);
    puts("}");
}

static int feature_vectors(void)
{
    feature_sends();
    const uint64_t writes = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE;
    create_qp_vector(IBV_QPT_UC, (struct ibv_qp_cap){100, 100, 4, 3, 64}, writes, 0);
    create_qp_vector(IBV_QPT_DRIVER, (struct ibv_qp_cap){100, 0, 4, 0, 64}, writes | IBV_QP_EX_WITH_RDMA_READ, 0);
    struct ibv_pd *pd = ibv_alloc_pd(open_device());
    CHECK(pd);
    memory_requests(pd);
    queue_requests(pd);
    return 0;
}
