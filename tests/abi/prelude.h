/* Gives meaning to the lines that tests/examples/abi_assertions.rs prints. */
#include <stddef.h>
#include <sys/socket.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <rdma/rdma_user_ioctl.h>
#include <rdma/rdma_user_rxe.h>

/* The kernel grows a structure at its end, and still takes the shorter form. */
#define STRUCTURE(name, size) _Static_assert(sizeof(struct name) >= size, #name " is shorter than ours");

#define FIELD(name, field, offset, size) \
	_Static_assert(offsetof(struct name, field) == offset, #name "." #field " is not at " #offset); \
	_Static_assert(sizeof(((struct name *)0)->field) == size, #name "." #field " is not " #size " bytes long");
