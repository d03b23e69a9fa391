/*
 * What each data-path call of the packaged libmlx5 costs, its caller included, through both of its APIs and in its
 * best mode: a thread domain, a single-threaded CQ and MLX5_SINGLE_THREADED. The cases are those of ../src/lib.rs.
 *
 *   libmlx5 time    the best nanoseconds per call
 *   libmlx5 step    instructions per call, counted with the trap flag of x86-64
 */
#define _GNU_SOURCE
#include "../../tests/libmlx5/rig.h"

#include <signal.h>
#include <time.h>

enum { DEPTH = 256, BATCH = 32, POLL_BATCH = 16, ROUNDS = 4000 };
enum op { WRITE_INLINE, SEND, WRITE };

#define INLINE static inline __attribute__((always_inline))

/* Request i has wr_id i and uses slot i of the local and remote buffers. */
static uint64_t payload[DEPTH], remote;
static uint32_t lkey, rkey;
static uint64_t id_sum; /* of the completions seen, so that none is optimised away */
static struct rig rig;

INLINE uint64_t local_addr(size_t i) { return (uintptr_t)&payload[i]; }
INLINE uint64_t remote_addr(size_t i) { return remote + 8 * i; }
INLINE void expect(bool ok) { if (__builtin_expect(!ok, 0)) abort(); }

/* ---- ibv_post_send, ibv_post_recv, ibv_poll_cq ---- */

/* Sets only the fields the provider reads; a memset would add to the caller's cost. */
INLINE void fill_wr(struct ibv_send_wr *wr, struct ibv_sge *sge, enum op op, size_t i, bool last)
{
    *sge = (struct ibv_sge){local_addr(i), 8, lkey};
    wr->wr_id = i;
    wr->next = last ? NULL : wr + 1;
    wr->sg_list = sge;
    wr->num_sge = 1;
    wr->opcode = op == SEND ? IBV_WR_SEND : IBV_WR_RDMA_WRITE;
    wr->send_flags = (last ? IBV_SEND_SIGNALED : 0) | (op == WRITE_INLINE ? IBV_SEND_INLINE : 0);
    if (op != SEND) {
        wr->wr.rdma.remote_addr = remote_addr(i);
        wr->wr.rdma.rkey = rkey;
    }
}

INLINE void verbs_post(enum op op, size_t first, size_t n)
{
    struct ibv_send_wr wr[BATCH], *bad;
    struct ibv_sge sge[BATCH];
    for (size_t k = 0; k < n - 1; k++)
        fill_wr(&wr[k], &sge[k], op, first + k, false);
    fill_wr(&wr[n - 1], &sge[n - 1], op, first + n - 1, true);
    expect(!ibv_post_send(rig.qp, wr, &bad));
}

INLINE void verbs_recv(size_t i)
{
    struct ibv_sge sge = {local_addr(i), 8, lkey};
    struct ibv_recv_wr wr = {.wr_id = i, .sg_list = &sge, .num_sge = 1}, *bad;
    expect(!ibv_post_recv(rig.qp, &wr, &bad));
}

INLINE void verbs_poll(int want)
{
    struct ibv_wc wc[POLL_BATCH];
    expect(ibv_poll_cq(rig.cq, want ? want : 1, wc) == want);
    for (int k = 0; k < want; k++) {
        expect(wc[k].status == IBV_WC_SUCCESS);
        id_sum += wc[k].wr_id;
    }
}

/* ---- ibv_wr_*, ibv_start_poll ---- */

INLINE void ex_request(struct ibv_qp_ex *qp, enum op op, size_t i, bool last)
{
    qp->wr_id = i;
    qp->wr_flags = last ? IBV_SEND_SIGNALED : 0;
    if (op == SEND)
        ibv_wr_send(qp);
    else
        ibv_wr_rdma_write(qp, rkey, remote_addr(i));
    if (op == WRITE_INLINE)
        ibv_wr_set_inline_data(qp, &payload[i], 8);
    else
        ibv_wr_set_sge(qp, lkey, local_addr(i), 8);
}

INLINE void ex_post(enum op op, size_t first, size_t n)
{
    struct ibv_qp_ex *qp = rig.qpx;
    ibv_wr_start(qp);
    for (size_t k = 0; k < n - 1; k++)
        ex_request(qp, op, first + k, false);
    ex_request(qp, op, first + n - 1, true);
    expect(!ibv_wr_complete(qp));
}

INLINE void ex_poll(int want)
{
    static struct ibv_poll_cq_attr none;
    struct ibv_cq_ex *cq = rig.cqx;
    expect(ibv_start_poll(cq, &none) == (want ? 0 : ENOENT));
    for (int left = want; left;) {
        expect(cq->status == IBV_WC_SUCCESS);
        id_sum += cq->wr_id;
        if (--left)
            expect(!ibv_next_poll(cq));
        else
            ibv_end_poll(cq);
    }
}

/* ---- Cases ---- */

enum kind { CYCLE, POST_SEND, POST_RECV, POLL, POLL_EMPTY };

/* name, API, kind, requests or CQEs per call, the call for request i */
#define CASES(X) \
    X(cycle, verbs, CYCLE, 1, (verbs_post(WRITE_INLINE, i, 1), verbs_poll(1))) \
    X(cycle, ex, CYCLE, 1, (ex_post(WRITE_INLINE, i, 1), ex_poll(1))) \
    X(write_inline, verbs, POST_SEND, 1, verbs_post(WRITE_INLINE, i, 1)) \
    X(write_inline, ex, POST_SEND, 1, ex_post(WRITE_INLINE, i, 1)) \
    X(send, verbs, POST_SEND, 1, verbs_post(SEND, i, 1)) \
    X(send, ex, POST_SEND, 1, ex_post(SEND, i, 1)) \
    X(write_32, verbs, POST_SEND, BATCH, verbs_post(WRITE, i, BATCH)) \
    X(write_32, ex, POST_SEND, BATCH, ex_post(WRITE, i, BATCH)) \
    X(receive, verbs, POST_RECV, 1, verbs_recv(i)) \
    X(poll_1, verbs, POLL, 1, verbs_poll(1)) \
    X(poll_16, verbs, POLL, POLL_BATCH, verbs_poll(POLL_BATCH)) \
    X(poll_16, ex, POLL, POLL_BATCH, ex_poll(POLL_BATCH)) \
    X(poll_empty, verbs, POLL_EMPTY, 1, verbs_poll(0)) \
    X(poll_empty, ex, POLL_EMPTY, 1, ex_poll(0))

#define DEFINE(name, api, kind, per_call, call) \
    static __attribute__((noipa)) void run_##name##_##api(size_t n) \
    { for (size_t i = 0; i < n; i += per_call) call; }
#define ENTRY(name, api, kind, per_call, call) {#name, #api, kind, per_call, run_##name##_##api},

CASES(DEFINE)

static const struct bench {
    const char *name, *api;
    enum kind kind;
    unsigned per_call;
    void (*run)(size_t n);
} cases[] = {CASES(ENTRY)};

static void open_afresh(void)
{
    if (rig.ctx)
        ibv_close_device(rig.ctx);
    rig_open(&rig, &(struct rig_config){
        .type = IBV_QPT_RC, .port = 1, .cap = {DEPTH, DEPTH, 1, 1, 8}, .thread_domain = true,
        .send_ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE});
    struct ibv_mr *mr = ibv_reg_mr(rig.pd, payload, sizeof payload, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr && rig.q.bf.size);
    lkey = mr->lkey, rkey = 0x4d5e6f, remote = 0x7f1122334000;
}

/* Posts n requests, completes them and polls them. `measure` runs the part that the case is about. */
static void round_trip(const struct bench *b, size_t n, void (*measure)(const struct bench *, size_t))
{
    bool recv = b->kind == POST_RECV, posting = recv || b->kind == POST_SEND;
    if (b->kind == POLL_EMPTY)
        return measure(b, n);
    uint16_t first = recv ? rq_counter(&rig) : sq_counter(&rig);
    if (posting)
        measure(b, n);
    else if (b->kind == POLL)
        run_write_inline_ex(n);
    for (size_t i = 0; i < n; i++)
        write_cqe(&rig, recv ? MLX5_CQE_RESP_SEND : MLX5_CQE_REQ, first + i);
    id_sum = 0;
    if (posting)
        run_poll_1_verbs(n);
    else
        measure(b, n);
    CHECK((uint16_t)(first + n) == (recv ? rq_counter(&rig) : sq_counter(&rig)));
    CHECK(id_sum == n * (n - 1) / 2);
}

/* ---- time ---- */

static double best_ns;

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec % 100000 * 1e9 + t.tv_nsec;
}

static void timed(const struct bench *b, size_t n)
{
    double begin = now();
    b->run(n);
    double ns = now() - begin;
    if (ns > 0 && ns < best_ns)
        best_ns = ns;
}

static double best_of_rounds(const struct bench *b, size_t n)
{
    best_ns = 1e18;
    for (int i = 0; i < ROUNDS; i++)
        round_trip(b, n, timed);
    return best_ns;
}

/* ---- step ---- */

static volatile long steps;

static void on_step(int signal) { (void)signal, steps++; }

static void stepped(const struct bench *b, size_t n)
{
    enum { TRAP_FLAG = 0x100 };
    steps = 0;
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | TRAP_FLAG);
    b->run(n);
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~TRAP_FLAG);
}

/* Three calls less one, which cancels entry and exit. The first run binds the symbols. */
static double instructions(const struct bench *b)
{
    round_trip(b, DEPTH, timed);
    round_trip(b, b->per_call, stepped);
    long once = steps;
    round_trip(b, 3 * b->per_call, stepped);
    return (steps - once) / 2.0;
}

static double nanoseconds(const struct bench *b)
{
    double clock_ns = best_of_rounds(b, 0);
    return (best_of_rounds(b, DEPTH) - clock_ns) * b->per_call / DEPTH;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2 && (!strcmp(argv[1], "time") || !strcmp(argv[1], "step")));
    setenv("MLX5_SINGLE_THREADED", "1", 1);
    signal(SIGTRAP, on_step);
    for (const struct bench *b = cases; b < cases + COUNT(cases); b++) {
        open_afresh();
        printf("%s %s %g\n", b->name, b->api, strcmp(argv[1], "step") ? nanoseconds(b) : instructions(b));
    }
    return 0;
}
