/*
 * One end of a conversation, on stock libibverbs. tests/examples/bareverbs_peer.rs is the same on our stack,
 * and describes the steps. The two exchange lines on standard input and output.
 *
 *     libibverbs_peer GID_INDEX
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

enum { LEN = 5000, NOTE_LEN = 24, PSN = 0xfffffa, DEPTH = 16, READ_DEPTH = 4, PORT = 1, PATIENCE_SECONDS = 120 };
enum { ALL_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };
static const uint64_t START = 0x01020304050607f8, ADDEND = 0x100000010, SWAPPED = 0x1122334455667788;

/* What the peer can reach. */
struct exposed {
	uint64_t word;
	uint8_t readable[LEN], written[LEN], announced[LEN];
};

/* What it cannot. */
struct local {
	uint8_t data[LEN], note[NOTE_LEN];
};

struct address {
	uint32_t qp_number, psn, lid, rkey;
	uint64_t gid[2], memory;
};

struct side {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *exposed_mr, *local_mr;
	struct ibv_comp_channel *channel;
	struct ibv_cq *send_cq, *receive_cq;
	struct ibv_qp *qp;
	struct exposed *exposed;
	struct local *local;
	struct address own, peer;
};

static uint8_t pattern(uint32_t seed, size_t at)
{
	return (seed + at) % 251;
}

static void fill(uint8_t *bytes, size_t len, uint32_t seed)
{
	for (size_t at = 0; at < len; at++)
		bytes[at] = pattern(seed, at);
}

static int holds(const uint8_t *bytes, size_t len, uint32_t seed)
{
	size_t at = 0;

	while (at < len && bytes[at] == pattern(seed, at))
		at++;
	return at == len;
}

static void *zeroed_pages(size_t len)
{
	void *memory;

	CHECK(posix_memalign(&memory, 4096, len) == 0);
	return memset(memory, 0, len);
}

static void create(struct side *s, int gid_index)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_port_attr port;
	union ibv_gid gid;

	CHECK(devices && devices[0]);
	CHECK(s->context = ibv_open_device(devices[0]));
	ibv_free_device_list(devices);
	CHECK(s->pd = ibv_alloc_pd(s->context));
	s->exposed = zeroed_pages(sizeof(*s->exposed));
	s->local = zeroed_pages(sizeof(*s->local));
	CHECK(s->exposed_mr = ibv_reg_mr(s->pd, s->exposed, sizeof(*s->exposed), IBV_ACCESS_LOCAL_WRITE | ALL_RIGHTS));
	CHECK(s->local_mr = ibv_reg_mr(s->pd, s->local, sizeof(*s->local), IBV_ACCESS_LOCAL_WRITE));
	CHECK(s->channel = ibv_create_comp_channel(s->context));
	CHECK(s->send_cq = ibv_create_cq(s->context, DEPTH, NULL, s->channel, 0));
	CHECK(s->receive_cq = ibv_create_cq(s->context, DEPTH, NULL, s->channel, 0));

	struct ibv_qp_init_attr shape = {
		.send_cq = s->send_cq, .recv_cq = s->receive_cq, .qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1,
			 .max_inline_data = 64 },
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = ALL_RIGHTS };

	CHECK(s->qp = ibv_create_qp(s->pd, &shape));
	CHECK(!ibv_modify_qp(s->qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	CHECK(!ibv_query_port(s->context, PORT, &port) && !ibv_query_gid(s->context, PORT, gid_index, &gid));
	s->own = (struct address){
		.qp_number = s->qp->qp_num, .psn = PSN, .lid = port.lid, .rkey = s->exposed_mr->rkey,
		.gid = { be64toh(gid.global.subnet_prefix), be64toh(gid.global.interface_id) },
		.memory = (uintptr_t)s->exposed,
	};
}

static void exchange_addresses(const struct address *own, struct address *peer)
{
	printf("%x %x %x %x %" PRIx64 " %" PRIx64 " %" PRIx64 "\n", own->qp_number, own->psn, own->lid, own->rkey,
	       own->gid[0], own->gid[1], own->memory);
	fflush(stdout);
	CHECK(scanf("%x %x %x %x %" SCNx64 " %" SCNx64 " %" SCNx64, &peer->qp_number, &peer->psn, &peer->lid,
		    &peer->rkey, &peer->gid[0], &peer->gid[1], &peer->memory) == 7);
}

static void meet(void)
{
	char word[8];

	puts("here");
	fflush(stdout);
	CHECK(scanf("%7s", word) == 1 && !strcmp(word, "here"));
}

static void connect_to_peer(struct side *s, int gid_index)
{
	struct ibv_port_attr port;
	struct ibv_qp_attr path = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = s->peer.qp_number,
		.rq_psn = s->peer.psn, .max_dest_rd_atomic = READ_DEPTH, .min_rnr_timer = 12,
		.ah_attr = { .dlid = s->peer.lid, .port_num = PORT },
	};
	struct ibv_qp_attr sending = {
		.qp_state = IBV_QPS_RTS, .sq_psn = PSN, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7,
		.max_rd_atomic = READ_DEPTH,
	};

	CHECK(!ibv_query_port(s->context, PORT, &port));
	if (port.link_layer == IBV_LINK_LAYER_ETHERNET || port.flags & IBV_QPF_GRH_REQUIRED) {
		path.ah_attr.is_global = 1;
		path.ah_attr.grh = (struct ibv_global_route){
			.dgid.global = { htobe64(s->peer.gid[0]), htobe64(s->peer.gid[1]) },
			.sgid_index = gid_index, .hop_limit = 64,
		};
	}
	CHECK(!ibv_modify_qp(s->qp, &path, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	CHECK(!ibv_modify_qp(s->qp, &sending, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct ibv_wc next_success(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &completion)))
		sched_yield();
	CHECK(found == 1);
	if (completion.status != IBV_WC_SUCCESS)
		fail(ibv_wc_status_str(completion.status), __FILE__, __LINE__);
	return completion;
}

/* Runs one request on the first `len` bytes of the local data. */
static void perform(struct side *s, struct ibv_send_wr request, uint32_t len)
{
	struct ibv_sge segment = { (uintptr_t)s->local->data, len, s->local_mr->lkey };
	struct ibv_send_wr *refused;

	request.sg_list = &segment;
	request.num_sge = 1;
	request.send_flags |= IBV_SEND_SIGNALED;
	CHECK(!ibv_post_send(s->qp, &request, &refused));
	next_success(s->send_cq);
}

static void transfer(struct side *s, enum ibv_wr_opcode opcode, size_t offset, uint32_t immediate)
{
	perform(s, (struct ibv_send_wr){
		.opcode = opcode, .imm_data = htonl(immediate), .wr.rdma = { s->peer.memory + offset, s->peer.rkey },
	}, LEN);
}

static uint64_t atomic(struct side *s, enum ibv_wr_opcode opcode, uint64_t compare_or_add, uint64_t swap)
{
	uint64_t old;

	perform(s, (struct ibv_send_wr){
		.opcode = opcode, .wr.atomic = { s->peer.memory, compare_or_add, swap, s->peer.rkey },
	}, sizeof(old));
	memcpy(&old, s->local->data, sizeof(old));
	return old;
}

static void act_on_peer(struct side *s)
{
	transfer(s, IBV_WR_RDMA_READ, offsetof(struct exposed, readable), 0);
	CHECK(holds(s->local->data, LEN, s->peer.qp_number));
	CHECK(atomic(s, IBV_WR_ATOMIC_FETCH_AND_ADD, ADDEND, 0) == START);
	CHECK(atomic(s, IBV_WR_ATOMIC_CMP_AND_SWP, START, 1) == START + ADDEND);
	CHECK(atomic(s, IBV_WR_ATOMIC_CMP_AND_SWP, START + ADDEND, SWAPPED) == START + ADDEND);
	fill(s->local->data, LEN, s->own.qp_number + 1);
	transfer(s, IBV_WR_RDMA_WRITE, offsetof(struct exposed, written), 0);
	fill(s->local->data, LEN, s->own.qp_number + 2);
	transfer(s, IBV_WR_RDMA_WRITE_WITH_IMM, offsetof(struct exposed, announced), 0xa1b2c3d4);
	fill(s->local->data, NOTE_LEN, s->own.qp_number + 3);
	perform(s, (struct ibv_send_wr){
		.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(0x01020304), .send_flags = IBV_SEND_INLINE,
	}, NOTE_LEN);
}

static void check_what_peer_did(struct side *s)
{
	struct ibv_wc announcement = next_success(s->receive_cq), note = next_success(s->receive_cq);

	CHECK(announcement.opcode == IBV_WC_RECV_RDMA_WITH_IMM && announcement.byte_len == LEN);
	CHECK(ntohl(announcement.imm_data) == 0xa1b2c3d4);
	CHECK(note.opcode == IBV_WC_RECV && note.wc_flags & IBV_WC_WITH_IMM && note.byte_len == NOTE_LEN);
	/* libibverbs hands the immediate over as it was on the wire. */
	CHECK(!memcmp(&note.imm_data, "\x01\x02\x03\x04", 4));
	CHECK(s->exposed->word == SWAPPED);
	CHECK(holds(s->exposed->written, LEN, s->peer.qp_number + 1));
	CHECK(holds(s->exposed->announced, LEN, s->peer.qp_number + 2));
	CHECK(holds(s->local->note, NOTE_LEN, s->peer.qp_number + 3));
}

static void destroy(struct side *s)
{
	CHECK(!ibv_destroy_qp(s->qp) && !ibv_destroy_cq(s->receive_cq) && !ibv_destroy_cq(s->send_cq));
	CHECK(!ibv_destroy_comp_channel(s->channel) && !ibv_dereg_mr(s->local_mr) && !ibv_dereg_mr(s->exposed_mr));
	CHECK(!ibv_dealloc_pd(s->pd) && !ibv_close_device(s->context));
}

int main(int argc, char **argv)
{
	struct side s;

	CHECK(argc == 2);
	alarm(PATIENCE_SECONDS);
	create(&s, atoi(argv[1]));
	s.exposed->word = START;
	fill(s.exposed->readable, LEN, s.own.qp_number);
	for (int count = 0; count < 2; count++) {
		struct ibv_sge segment = { (uintptr_t)s.local->note, NOTE_LEN, s.local_mr->lkey };
		struct ibv_recv_wr receive = { .sg_list = &segment, .num_sge = 1 }, *refused;

		CHECK(!ibv_post_recv(s.qp, &receive, &refused));
	}
	exchange_addresses(&s.own, &s.peer);
	connect_to_peer(&s, atoi(argv[1]));
	meet();
	act_on_peer(&s);
	check_what_peer_did(&s);
	meet();
	destroy(&s);
	fputs("libibverbs_peer: verified\n", stderr);
	return 0;
}
