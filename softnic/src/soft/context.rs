//! What the kernel keeps for one device file: its objects by handle, and the dispatch of its requests.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use bareverbs_mlx5::abi as mlx5;
use bareverbs_mlx5::devx::abi as devx;
use bareverbs_uverbs::abi::ioctl::{destroy, invoke_write, method, object};
use bareverbs_uverbs::abi::verbs::write_command;
use bareverbs_uverbs::{Call, Mapping};
use zerocopy::FromBytes;

use super::events::{AsyncEvents, Channels};
use super::node::Membership;
use super::queue_pair::QueuePair;
use super::uar::Uar;
use super::{SoftOptions, errno};
use crate::engine::{Faults, Refused};
use crate::faults::Script;
use crate::firmware::{Firmware, Kind};

/// An object, with the engine's number for it.
pub(super) enum Object {
    Domain(u32),
    Region(u32),
    /// A region over a dma-buf, which the device has mapped for itself.
    DmaBuf {
        index: u32,
        _mapping: Mapping,
    },
    Window(u32),
    Address,
    Srq(u32),
    DcTarget(u32),
    Uar(Arc<Uar>),
    Cq {
        number: u32,
        uar: Arc<Uar>,
    },
    Qp(Box<QueuePair>),
    /// Made by a firmware command.
    Firmware(Kind, u32),
}

impl Object {
    /// Its id in the ioctl ABI.
    fn kind(&self) -> u16 {
        match self {
            Self::Domain(_) => object::PD,
            Self::Region(_) | Self::DmaBuf { .. } => object::MR,
            Self::Window(_) => object::MW,
            Self::Address => object::AH,
            Self::Srq(_) => object::SRQ,
            Self::Uar(_) => mlx5::UAR_ALLOC.object,
            Self::Cq { .. } => object::CQ,
            Self::Qp(_) | Self::DcTarget(_) => object::QP,
            Self::Firmware(Kind::Umem, _) => devx::UMEM_REGISTER.object,
            Self::Firmware(..) => devx::OBJECT_CREATE.object,
        }
    }
}

pub(super) struct Entry {
    pub(super) object: Object,
    /// The handles of the objects that cannot be destroyed before this one.
    parents: Vec<u32>,
    children: u32,
}

pub(super) struct Context {
    pub(super) settings: SoftOptions,
    /// What each of its queue pairs is told.
    pub(super) faults: Faults,
    pub(super) script: Arc<Mutex<Script>>,
    pub(super) is_unplugged: bool,
    /// Handles are not reused, so children come after their parents.
    pub(super) objects: BTreeMap<u32, Entry>,
    next_handle: u32,
    pub(super) has_user_context: bool,
    /// Present if the user context has asked for DEVX.
    pub(super) firmware: Option<Firmware>,
    pub(super) async_events: Option<Arc<AsyncEvents>>,
    pub(super) channels: Channels,
    pub(super) uars: BTreeMap<u32, Weak<Uar>>,
    pub(super) node: Membership,
}

impl Context {
    pub(super) fn new(node: Membership, settings: SoftOptions) -> Self {
        Self {
            settings,
            faults: Faults::default(),
            script: Arc::default(),
            is_unplugged: false,
            objects: BTreeMap::new(),
            next_handle: 0,
            has_user_context: false,
            firmware: None,
            async_events: None,
            channels: Channels::default(),
            uars: BTreeMap::new(),
            node,
        }
    }

    pub(super) fn answer(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        match call.method() {
            method::GET_CONTEXT => self.get_context(call),
            _ if !self.has_user_context => errno(libc::EINVAL),
            method::INVOKE_WRITE => self.answer_write(call),
            method::QUERY_PORT => self.query_port(call),
            method::QUERY_GID_TABLE => self.query_gids(call),
            method::ASYNC_EVENT_ALLOC => self.alloc_async_events(call),
            method::CQ_CREATE => self.create_cq(call),
            method::QP_CREATE => self.create_qp(call),
            method::SRQ_CREATE => self.create_srq(call),
            method::REG_DMABUF_MR => self.register_dma_buf(call),
            mlx5::UAR_ALLOC => self.alloc_uar(call),
            method::PD_DESTROY
            | method::MR_DESTROY
            | method::MW_DESTROY
            | method::AH_DESTROY
            | method::SRQ_DESTROY
            | method::CQ_DESTROY
            | method::QP_DESTROY
            | devx::OBJECT_DESTROY
            | devx::UMEM_DEREGISTER
            | mlx5::UAR_DESTROY => self.answer_destroy(call),
            devx::OTHER
            | devx::QUERY_EQN
            | devx::OBJECT_CREATE
            | devx::OBJECT_MODIFY
            | devx::OBJECT_QUERY
            | devx::UMEM_REGISTER => self.answer_devx(call),
            _ => errno(libc::EPROTONOSUPPORT),
        }
    }

    fn answer_write(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        match call.constant(invoke_write::WRITE_CMD)? as u32 {
            write_command::EX_QUERY_DEVICE => self.query_device(call),
            write_command::ALLOC_PD => self.alloc_domain(call),
            write_command::REG_MR => self.register(call),
            write_command::CREATE_COMP_CHANNEL => self.create_channel(call),
            write_command::MODIFY_QP => self.modify_qp(call),
            write_command::QUERY_QP => self.query_qp(call),
            write_command::EX_CREATE_QP => self.create_qp_by_write(call),
            write_command::EX_MODIFY_QP => self.modify_qp_with_answer(call),
            write_command::EX_MODIFY_CQ => self.moderate_cq(call),
            write_command::MODIFY_SRQ => self.modify_srq(call),
            write_command::CREATE_AH => self.create_address(call),
            write_command::ALLOC_MW => self.alloc_window(call),
            _ => errno(libc::EOPNOTSUPP),
        }
    }

    pub(super) fn add(&mut self, object: Object, parents: &[u32]) -> u32 {
        for parent in parents {
            self.objects.entry(*parent).and_modify(|parent| parent.children += 1);
        }
        while self.objects.contains_key(&self.next_handle) {
            self.next_handle = self.next_handle.wrapping_add(1);
        }
        let handle = self.next_handle;
        self.next_handle = handle.wrapping_add(1);
        self.objects.insert(handle, Entry { object, parents: parents.to_vec(), children: 0 });
        handle
    }

    pub(super) fn get(&self, handle: u32) -> Option<&Object> {
        self.objects.get(&handle).map(|entry| &entry.object)
    }

    pub(super) fn qp_numbers(&self) -> impl Iterator<Item = u32> {
        self.objects.values().filter_map(|entry| match &entry.object {
            Object::Qp(qp) => Some(qp.number),
            Object::DcTarget(number) | Object::Firmware(Kind::Qp | Kind::Dct, number) => Some(*number),
            _ => None,
        })
    }

    fn answer_destroy(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let handle = call.handle(call.method().id & 0xf000 | destroy::HANDLE)?;
        match self.objects.get(&handle) {
            None => errno(libc::ENOENT),
            Some(entry) if entry.object.kind() != call.method().object => errno(libc::EINVAL),
            Some(entry) if entry.children > 0 || self.is_used_by_firmware(&entry.object) => {
                errno(libc::EBUSY)
            }
            Some(_) => self.destroy(handle),
        }
    }

    fn destroy(&mut self, handle: u32) -> io::Result<()> {
        let Some(Entry { object, parents, .. }) = self.objects.remove(&handle) else {
            return errno(libc::ENOENT);
        };
        for parent in parents {
            self.objects.entry(parent).and_modify(|parent| parent.children -= 1);
        }
        let mut engine = self.node.enter();
        match object {
            Object::Firmware(kind, number) => {
                drop(engine);
                self.destroy_firmware_object(kind, number)?;
            }
            Object::Address | Object::Domain(_) | Object::Uar(_) => {}
            Object::Region(index) | Object::Window(index) | Object::DmaBuf { index, .. } => {
                engine.destroy_key(index)?
            }
            Object::Srq(number) => {
                engine.host_mut().srqs.remove(&number);
                engine.destroy_srq(number)?;
            }
            Object::DcTarget(number) => {
                engine.host_mut().qps.remove(&number);
                engine.destroy_qp(number)?;
            }
            Object::Cq { number, .. } => {
                engine.host_mut().cqs.remove(&number);
                engine.destroy_cq(number)?;
            }
            Object::Qp(qp) => {
                engine.host_mut().qps.remove(&qp.number);
                engine.destroy_qp(qp.number)?;
            }
        }
        Ok(())
    }
}

impl Drop for Context {
    /// Closing the file destroys whatever is left.
    fn drop(&mut self) {
        while let Some(&handle) = self.objects.keys().next_back() {
            let _ = self.destroy(handle);
        }
    }
}

/// The structure of a write command. A shorter one gives `ENOSPC`, as in the kernel.
pub(super) fn core_request<T: FromBytes>(call: &Call<'_>) -> io::Result<T> {
    T::read_from_prefix(call.bytes(invoke_write::CORE_IN)?)
        .map(|(request, _)| request)
        .or(errno(libc::ENOSPC))
}

impl From<Refused> for io::Error {
    fn from(refused: Refused) -> Self {
        Self::from_raw_os_error(if refused == Refused::InUse { libc::EBUSY } else { libc::EINVAL })
    }
}
