//! The DEVX methods of `<rdma/mlx5_user_ioctl_cmds.h>`.

use bareverbs_uverbs::abi::ioctl::Method;
use bareverbs_uverbs::abi_numbers;

/// The flag of a context that may use DEVX.
pub const CONTEXT_FLAG: u32 = 1;

/// Runs a command that concerns no object.
pub const OTHER: Method = Method { object: 0x1000, id: 0x1000 };
/// Finds the event queue of an interrupt vector.
pub const QUERY_EQN: Method = Method { object: 0x1000, id: 0x1002 };
/// Runs a command that creates an object.
pub const OBJECT_CREATE: Method = Method { object: 0x1001, id: 0x1000 };
/// Destroys such an object.
pub const OBJECT_DESTROY: Method = Method { object: 0x1001, id: 0x1001 };
/// Runs a command that changes an object.
pub const OBJECT_MODIFY: Method = Method { object: 0x1001, id: 0x1002 };
/// Runs a command that reads an object.
pub const OBJECT_QUERY: Method = Method { object: 0x1001, id: 0x1003 };
/// Pins memory.
pub const UMEM_REGISTER: Method = Method { object: 0x1002, id: 0x1000 };
/// Unpins memory.
pub const UMEM_DEREGISTER: Method = Method { object: 0x1002, id: 0x1001 };

abi_numbers! {
    /// Attributes of [`OTHER`].
    other: u16 { CMD_IN = 0x1000, CMD_OUT = 0x1001 }
    /// Attributes of [`QUERY_EQN`].
    query_eqn: u16 { USER_VEC = 0x1000, DEV_EQN = 0x1001 }
    /// Attributes of [`OBJECT_CREATE`], [`OBJECT_MODIFY`] and [`OBJECT_QUERY`].
    object: u16 { HANDLE = 0x1000, CMD_IN = 0x1001, CMD_OUT = 0x1002 }
    /// Attributes of [`UMEM_REGISTER`].
    register_umem: u16 {
        HANDLE = 0x1000, ADDR = 0x1001, LEN = 0x1002, ACCESS = 0x1003, OUT_ID = 0x1004, PGSZ_BITMAP = 0x1005,
    }
}
