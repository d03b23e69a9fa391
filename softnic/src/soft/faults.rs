//! The methods that make `soft0` misbehave, and their effect on its control path.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bareverbs_mlx5::abi as mlx5;
use bareverbs_mlx5::cqe::Syndrome;
use bareverbs_mlx5::devx::abi as devx;
use bareverbs_uverbs::abi::ioctl::{invoke_write, method, reg_dmabuf_mr};
use bareverbs_uverbs::abi::verbs::{self as abi, event, qp_mask, write_command};
use bareverbs_uverbs::{Call, QpState};

use super::context::{Context, Object, core_request};
use super::{SoftDevice, errno};
use crate::engine::QpAttributes;
use crate::faults::{Command, Resource, Stage, When};
use crate::lock;

/// # Faults
///
/// A fault concerns this open device alone, with its present and future queue pairs. Each method replaces what
/// an earlier call of it has set. A `status` is a `bareverbs::Status` or a [`Syndrome`]; one that no failed CQE
/// can carry is refused.
impl SoftDevice {
    /// Seeds the chances and the delays of the faults that are set from now on. The seed begins as 0.
    pub fn set_seed(&self, seed: u64) {
        self.change_faults(|context| lock(&context.script).set_seed(seed));
    }

    /// Fails requests of the send queues before they have any effect. Unsignalled ones count, and retries do not.
    pub fn fail_requests(&self, when: When, status: impl TryInto<Syndrome>) -> io::Result<()> {
        self.fail_stage(Stage::Request, when, status)
    }

    /// Fails requests of the send queues after they have taken effect, as when the acknowledgement is lost.
    pub fn fail_completions(&self, when: When, status: impl TryInto<Syndrome>) -> io::Result<()> {
        self.fail_stage(Stage::Completion, when, status)
    }

    /// Fails receives as their message arrives. A reliable sender's request fails too.
    pub fn fail_receives(&self, when: When, status: impl TryInto<Syndrome>) -> io::Result<()> {
        self.fail_stage(Stage::Receive, when, status)
    }

    /// Fails calls that would enter the kernel, such as those that create, register, query or connect, with
    /// `errno`. Those of the connection manager count, and [teardowns](Self::fail_teardowns) do not.
    pub fn fail_commands(&self, when: When, errno: i32) {
        self.change_faults(|context| lock(&context.script).fail_command(Command::Ordinary, when, errno));
    }

    /// Fails the calls that destroy an object or reset a queue pair, with `errno`. The library then leaks the
    /// memory that the device could still reach.
    pub fn fail_teardowns(&self, when: When, errno: i32) {
        self.change_faults(|context| lock(&context.script).fail_command(Command::Teardown, when, errno));
    }

    /// Refuses, with `ENOMEM`, whatever would put more than `limit` of a resource in use. `None` lifts the limit.
    pub fn set_limit(&self, resource: Resource, limit: Option<u64>) {
        self.change_faults(|context| {
            let limits = &mut lock(&context.script).limits;
            limits.remove(&resource);
            limits.extend(limit.map(|limit| (resource, limit)));
        });
    }

    /// Makes the send queues' successful completions wait for a seeded time within `delay`, in their order. Those
    /// that finish meanwhile then wait together in turn. A range that ends at zero withdraws the fault.
    pub fn set_completion_delay(&self, delay: RangeInclusive<Duration>) {
        self.change_faults(|context| lock(&context.script).delay_completions(delay));
    }

    /// While completions are held, requests are executed and receives complete, but the send queues' successful
    /// completions wait.
    pub fn set_completions_held(&self, held: bool) {
        self.change_faults(|context| context.faults.completions_held = held);
    }

    /// While it is stalled, no request starts.
    pub fn set_stalled(&self, stalled: bool) {
        self.change_faults(|context| context.faults.stalled = stalled);
    }

    /// While it is unplugged, every new message to it or from it is lost, and is retried as on a card. Nothing
    /// reports it, as if the break were beyond the switch.
    pub fn set_unplugged(&self, unplugged: bool) {
        self.change_faults(|context| context.is_unplugged = unplugged);
    }

    /// While its port is down, messages are lost as if it were [unplugged](Self::set_unplugged), and no address
    /// resolves. The port's state says so, and an event reports each change.
    pub fn set_port_down(&self, down: bool) {
        self.change_faults(|context| {
            let script = &mut lock(&context.script);
            if std::mem::replace(&mut script.is_port_down, down) != down && !script.is_removed {
                let port = context.listener(super::identity::PORT.into());
                port.tell_for_good(if down { event::PORT_ERR } else { event::PORT_ACTIVE });
            }
        });
    }

    /// Moves every connected queue pair to the error state, as a fatal error on each would.
    pub fn fail_queue_pairs(&self) {
        let Ok(context) = self.context() else { return };
        let mut engine = context.node.enter();
        for number in context.qp_numbers() {
            if engine.query_qp(number).is_ok_and(|(state, _)| state >= QpState::ReadyToReceive) {
                let _ = engine.modify_qp(number, QpState::Error, &QpAttributes::default());
            }
        }
    }

    /// Removes the device for good, as unbinding a card's driver does. Nothing completes any more, and every call
    /// but a destroy fails. It reports a fatal event, and ends its listeners, connections and completion channels.
    pub fn remove(&self) {
        self.change_faults(|context| {
            if std::mem::replace(&mut lock(&context.script).is_removed, true) {
                return;
            }
            context.faults.removed = true;
            let mut engine = context.node.enter();
            for number in context.qp_numbers() {
                let _ = engine.set_faults(number, context.faults.clone());
                let _ = engine.modify_qp(number, QpState::Reset, &QpAttributes::default());
            }
            context.channels.values().for_each(|channel| channel.close());
            context.listener(0).tell_for_good(event::DEVICE_FATAL);
            drop(engine);
            crate::cm::remove_device(&context.script);
        });
    }

    /// How many requests, receives and calls have been failed on demand or at a limit. A test that fails the first,
    /// the second and so on has tried them all when a run leaves this at 0.
    pub fn injected_failures(&self) -> u64 {
        self.context().map_or(0, |context| lock(&context.script).injected)
    }

    fn fail_stage(&self, stage: Stage, when: When, status: impl TryInto<Syndrome>) -> io::Result<()> {
        let syndrome = status.try_into().map_err(|_| {
            io::Error::new(io::ErrorKind::InvalidInput, "a request cannot be failed with that status")
        })?;
        self.change_faults(|context| lock(&context.script).fail_stage(stage, when, syndrome));
        Ok(())
    }

    fn change_faults(&self, change: impl FnOnce(&mut Context)) {
        let Ok(mut context) = self.context() else { return };
        context.faults.script = Some(Arc::clone(&context.script));
        change(&mut context);
        let is_port_down = lock(&context.script).is_port_down;
        context.faults.unplugged = context.is_unplugged || is_port_down;
        let mut engine = context.node.enter();
        for number in context.qp_numbers() {
            let _ = engine.set_faults(number, context.faults.clone());
        }
    }
}

impl Context {
    /// Answers a call, unless a fault refuses it.
    pub(super) fn answer_under_faults(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        if self.faults.script.is_none() {
            return self.answer(call);
        }
        match call.method() {
            method::PD_DESTROY
            | method::MR_DESTROY
            | method::MW_DESTROY
            | method::AH_DESTROY
            | method::SRQ_DESTROY
            | method::CQ_DESTROY
            | method::QP_DESTROY => lock(&self.script).pass_command(Command::Teardown)?,
            // A driver's own methods go with the driver. The kernel has destroyed their objects by then.
            mlx5::UAR_DESTROY | devx::OBJECT_DESTROY | devx::UMEM_DEREGISTER if self.faults.removed => {
                return self.answer(call).and(errno(libc::EIO));
            }
            mlx5::UAR_DESTROY | devx::OBJECT_DESTROY | devx::UMEM_DEREGISTER => {
                self.admit(Command::Teardown)?
            }
            _ if is_reset(call) => self.admit(Command::Teardown)?,
            _ => self.admit(Command::Ordinary).and_then(|()| self.check_limits(call))?,
        }
        self.answer(call)
    }

    /// Counts one call, and fails if its turn has come or the device is gone.
    pub(super) fn admit(&self, command: Command) -> io::Result<()> {
        if self.faults.removed { errno(libc::EIO) } else { lock(&self.script).pass_command(command) }
    }

    fn check_limits(&self, call: &Call<'_>) -> io::Result<()> {
        for (resource, amount) in demands(call).into_iter().flatten() {
            let limit = lock(&self.script).limits.get(&resource).copied();
            if limit.is_some_and(|limit| self.in_use(resource).saturating_add(amount) > limit) {
                lock(&self.script).injected += 1;
                return errno(libc::ENOMEM);
            }
        }
        Ok(())
    }

    fn in_use(&self, resource: Resource) -> u64 {
        let engine = self.node.enter();
        let share = |object: &Object| match (resource, object) {
            (Resource::RegisteredBytes, Object::Region(index) | Object::DmaBuf { index, .. }) => {
                engine.key(*index).map_or(0, |key| key.len)
            }
            (Resource::Domains, Object::Domain(..))
            | (Resource::Regions, Object::Region(..) | Object::DmaBuf { .. })
            | (Resource::Windows, Object::Window(..))
            | (Resource::CompletionQueues, Object::Cq { .. })
            | (Resource::QueuePairs, Object::Qp(..) | Object::DcTarget(..))
            | (Resource::SharedReceiveQueues, Object::Srq(..))
            | (Resource::AddressHandles, Object::Address)
            | (Resource::DoorbellPages, Object::Uar(..)) => 1,
            _ => 0,
        };
        self.objects.values().map(|entry| share(&entry.object)).fold(0, u64::saturating_add)
    }
}

fn write_command_of(call: &Call<'_>) -> Option<u32> {
    let code = call.constant(invoke_write::WRITE_CMD).ok().filter(|_| call.method() == method::INVOKE_WRITE);
    code.map(|code| code as u32)
}

fn is_reset(call: &Call<'_>) -> bool {
    matches!(write_command_of(call), Some(write_command::MODIFY_QP | write_command::EX_MODIFY_QP))
        && core_request::<abi::ModifyQp>(call).is_ok_and(|request| {
            request.attr_mask & qp_mask::STATE != 0 && request.qp_state == QpState::Reset.code()
        })
}

/// What a call would put in use.
fn demands(call: &Call<'_>) -> [Option<(Resource, u64)>; 2] {
    let (resource, bytes) = match (call.method(), write_command_of(call)) {
        (_, Some(write_command::ALLOC_PD)) => (Resource::Domains, None),
        (_, Some(write_command::REG_MR)) => {
            (Resource::Regions, core_request::<abi::RegMr>(call).ok().map(|request| request.length))
        }
        (method::REG_DMABUF_MR, _) => (Resource::Regions, call.input(reg_dmabuf_mr::LENGTH).ok()),
        (_, Some(write_command::ALLOC_MW)) => (Resource::Windows, None),
        (method::CQ_CREATE, _) => (Resource::CompletionQueues, None),
        (method::QP_CREATE, _) | (_, Some(write_command::EX_CREATE_QP)) => (Resource::QueuePairs, None),
        (method::SRQ_CREATE, _) => (Resource::SharedReceiveQueues, None),
        (_, Some(write_command::CREATE_AH)) => (Resource::AddressHandles, None),
        (mlx5::UAR_ALLOC, _) => (Resource::DoorbellPages, None),
        _ => return [None; 2],
    };
    [Some((resource, 1)), bytes.map(|bytes| (Resource::RegisteredBytes, bytes))]
}
