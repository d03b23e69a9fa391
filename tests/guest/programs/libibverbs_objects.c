/*
 * Makes one of each kind of object beyond a plain reliable connection, on stock libmlx5.
 * tests/examples/bareverbs_objects.rs does the same on our stack.
 *
 *     libibverbs_objects GID_INDEX
 */
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include "check.h"

enum { PORT = 1, PSN = 0x123456, KEY = 0x11223344, READ_DEPTH = 4, COMPLETIONS = 200, DEPTH = 16 };
enum {
	ALL_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	TO_INIT = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
	PATH = IBV_QP_AV | IBV_QP_PATH_MTU,
	PEER = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
	RELIABLE_SENDING = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			   IBV_QP_MAX_QP_RD_ATOMIC,
};

/* Every attribute of a queue pair that is its own peer. Each step's mask picks some. */
static struct ibv_qp_attr attributes(struct ibv_context *context, int gid_index)
{
	struct ibv_port_attr port;
	struct ibv_qp_attr all = {
		.port_num = PORT, .qp_access_flags = ALL_RIGHTS, .qkey = KEY, .path_mtu = IBV_MTU_1024,
		.rq_psn = PSN, .sq_psn = PSN, .max_dest_rd_atomic = READ_DEPTH, .max_rd_atomic = READ_DEPTH,
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .port_num = PORT, .grh = { .sgid_index = gid_index, .hop_limit = 64 } },
	};

	CHECK(!ibv_query_port(context, PORT, &port) && !ibv_query_gid(context, PORT, gid_index, &all.ah_attr.grh.dgid));
	all.ah_attr.dlid = port.lid;
	all.ah_attr.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET || port.flags & IBV_QPF_GRH_REQUIRED;
	return all;
}

/* Takes a queue pair through INIT, RTR and, unless its mask is 0, RTS. */
static void raise_qp(struct ibv_qp *qp, struct ibv_qp_attr all, int init, int receiving, int sending)
{
	CHECK(qp);
	all.dest_qp_num = qp->qp_num;
	all.qp_state = IBV_QPS_INIT;
	CHECK(!ibv_modify_qp(qp, &all, IBV_QP_STATE | TO_INIT | init));
	all.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &all, IBV_QP_STATE | receiving));
	all.qp_state = IBV_QPS_RTS;
	CHECK(!sending || !ibv_modify_qp(qp, &all, IBV_QP_STATE | sending));
}

static struct ibv_qp_init_attr_ex *shape(enum ibv_qp_type type, struct ibv_pd *pd, struct ibv_cq *cq,
					 struct ibv_srq *srq)
{
	static struct ibv_qp_init_attr_ex latest;

	latest = (struct ibv_qp_init_attr_ex){
		.qp_type = type, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd, .send_cq = cq, .recv_cq = cq, .srq = srq,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = 1, .max_inline_data = 64 },
	};
	if (!srq && type != IBV_QPT_DRIVER) {
		latest.cap.max_recv_wr = DEPTH;
		latest.cap.max_recv_sge = 1;
	}
	return &latest;
}

/* The kernel destroys everything when the program ends. */
int main(int argc, char **argv)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_cq_init_attr_ex cq_size = { .cqe = COMPLETIONS };
	struct mlx5dv_cq_init_attr wide = { .comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 128 };
	struct ibv_srq_init_attr srq_size = { .attr = { .max_wr = 31, .max_sge = 2 } };
	struct mlx5dv_qp_init_attr dc = { .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC };
	struct mlx5dv_qp_init_attr scattering = {
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, .create_flags = MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE,
	};
	struct ibv_device_attr limits;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq, *wide_cq;
	struct ibv_srq *srq;

	CHECK(argc == 2 && devices && devices[0]);
	CHECK(context = ibv_open_device(devices[0]));
	CHECK(pd = ibv_alloc_pd(context));
	CHECK(cq = ibv_create_cq(context, COMPLETIONS, NULL, NULL, 0));
	CHECK(wide_cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(context, &cq_size, &wide)));
	CHECK(srq = ibv_create_srq(pd, &srq_size));
	CHECK(ibv_alloc_mw(pd, IBV_MW_TYPE_2));

	struct ibv_qp_attr all = attributes(context, atoi(argv[1]));

	raise_qp(mlx5dv_create_qp(context, shape(IBV_QPT_RC, pd, cq, srq), &scattering), all, IBV_QP_ACCESS_FLAGS,
		 PATH | PEER | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, RELIABLE_SENDING);
	raise_qp(ibv_create_qp_ex(context, shape(IBV_QPT_UC, pd, wide_cq, NULL)), all, IBV_QP_ACCESS_FLAGS,
		 PATH | PEER, IBV_QP_SQ_PSN);
	raise_qp(ibv_create_qp_ex(context, shape(IBV_QPT_UD, pd, cq, NULL)), all, IBV_QP_QKEY, 0, IBV_QP_SQ_PSN);
	/* An initiator has no one peer whose depth it could take. */
	CHECK(!ibv_query_device(context, &limits));
	all.max_rd_atomic = limits.max_qp_init_rd_atom;
	dc.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
	raise_qp(mlx5dv_create_qp(context, shape(IBV_QPT_DRIVER, pd, cq, NULL), &dc), all, 0, PATH, RELIABLE_SENDING);
	dc.dc_init_attr = (struct mlx5dv_dc_init_attr){ .dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = KEY };
	raise_qp(mlx5dv_create_qp(context, shape(IBV_QPT_DRIVER, pd, cq, srq), &dc), all, IBV_QP_ACCESS_FLAGS,
		 PATH | IBV_QP_MIN_RNR_TIMER, 0);
	return 0;
}
