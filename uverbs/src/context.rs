//! An open device, and ownership of the kernel objects made on it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::ioctl::{
    Method, alloc_async_event, destroy, get_context, invoke_write, method, query_gid_table, query_port,
};
use crate::abi::verbs::{self as abi, write_command};
use crate::discovery::Driver;
use crate::events::{adopt_event_fd, read_event};
use crate::{Attendant, Command, DeviceFile, Error, GidEntry, Process, Result};

/// A provider's private request, and room for its private response.
#[derive(Debug, Default)]
pub struct DriverData<'a> {
    pub(crate) request: &'a [u8],
    pub(crate) response: &'a mut [u8],
}

impl<'a> DriverData<'a> {
    /// Pairs the two. `()` stands for a side that the command lacks.
    pub fn new(
        request: &'a (impl IntoBytes + Immutable),
        response: &'a mut (impl IntoBytes + FromBytes),
    ) -> Self {
        Self { request: request.as_bytes(), response: response.as_mut_bytes() }
    }
}

/// A device file with a user context on it.
#[derive(Debug)]
pub struct Context {
    file: Arc<dyn DeviceFile>,
    driver: Driver,
    process: Process,
    completion_vectors: u32,
    async_events: OwnedFd,
}

impl Context {
    /// Creates the user context, which must precede every other request.
    pub fn new(file: Arc<dyn DeviceFile>, driver: Driver, data: DriverData<'_>) -> Result<Arc<Self>> {
        let (mut completion_vectors, mut core_support) = (0u32, 0u64);
        let get = Command::new(method::GET_CONTEXT)
            .output(get_context::NUM_COMP_VECTORS, &mut completion_vectors)
            .output(get_context::CORE_SUPPORT, &mut core_support)
            .driver_data(data);
        // SAFETY: no driver's context request holds a pointer.
        unsafe { get.run(&*file, driver.id()) }
            .map_err(|cause| Error::new("create a user context", cause))?;

        let alloc = Command::new(method::ASYNC_EVENT_ALLOC).creates(alloc_async_event::FD_HANDLE);
        // SAFETY: the request holds no pointer, and the descriptor that it returns is new.
        let async_events = unsafe { alloc.run(&*file, driver.id()).and_then(|fd| adopt_event_fd(fd)) }
            .map_err(|cause| Error::new("open the asynchronous event descriptor", cause))?;
        Ok(Arc::new(Self { file, driver, process: Process::current(), completion_vectors, async_events }))
    }

    /// The device file.
    pub fn file(&self) -> &dyn DeviceFile {
        &*self.file
    }

    /// The process that opened the device.
    pub fn process(&self) -> Process {
        self.process
    }

    /// How many interrupt vectors completion queues can choose from.
    pub fn completion_vectors(&self) -> u32 {
        self.completion_vectors
    }

    /// Fails in a forked child. `action` is a phrase that can follow "cannot".
    pub fn check_process(&self, action: &'static str) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(Error::new(
            action,
            io::Error::other("the device was opened before this process forked; open it again"),
        ))
    }

    /// The handle of `object`, which on any other context would name something else.
    pub(crate) fn handle_of(&self, object: &Object) -> Result<u32> {
        if std::ptr::eq(self, &*object.context) {
            return Ok(object.handle);
        }
        let cause = io::Error::new(io::ErrorKind::InvalidInput, "it belongs to another open device");
        Err(Error::new("use an object", cause))
    }

    /// Runs `command`, and returns the number of what it [creates](Command::creates), or else 0.
    ///
    /// # Safety
    /// Addresses inside the command's inputs stay valid for as long as the device uses them, and the command
    /// does not destroy an object that an [`Object`] owns.
    pub unsafe fn execute(&self, action: &'static str, command: Command<'_>) -> Result<u32> {
        self.check_process(action)?;
        // SAFETY: passed on to the caller.
        unsafe { command.run(&*self.file, self.driver.id()) }.map_err(|cause| {
            match cause.raw_os_error() == Some(libc::EIO) && self.is_removed() {
                true => Error::removal(action),
                false => Error::new(action, cause),
            }
        })
    }

    /// Asks the kernel whether the device has been taken away from this file.
    pub fn is_removed(&self) -> bool {
        // Firmware errors are `EIO` too. But a port that cannot exist never reaches the driver, and so gives
        // `EINVAL` for as long as there is one.
        let mut response = abi::ExPortAttributes::default();
        let query = Command::new(method::QUERY_PORT)
            .constant(query_port::PORT_NUM, u8::MAX)
            .output(query_port::RESP, &mut response);
        // SAFETY: a query holds no address and changes nothing.
        self.process.is_current()
            && unsafe { query.run(&*self.file, self.driver.id()) }
                .is_err_and(|cause| cause.raw_os_error() == Some(libc::EIO))
    }

    /// Runs a write command that has no ioctl method of its own, and returns its response.
    ///
    /// # Safety
    /// As for [`execute`](Self::execute).
    pub unsafe fn invoke_write<Response: FromBytes + IntoBytes>(
        &self,
        action: &'static str,
        command: u32,
        request: &(impl IntoBytes + Immutable),
        data: DriverData<'_>,
    ) -> Result<Response> {
        let mut response = Response::new_zeroed();
        let invoke = Command::new(method::INVOKE_WRITE)
            .constant(invoke_write::WRITE_CMD, command)
            .input(invoke_write::CORE_IN, request)
            .output(invoke_write::CORE_OUT, &mut response)
            .driver_data(data);
        // SAFETY: passed on to the caller.
        unsafe { self.execute(action, invoke) }?;
        Ok(response)
    }

    /// The device's identity and limits.
    pub fn query_device(&self) -> Result<abi::ExDeviceAttributes> {
        let (command, request) = (write_command::EX_QUERY_DEVICE, abi::ExQueryDevice::default());
        // SAFETY: a query holds no address and changes nothing.
        unsafe { self.invoke_write("query the device", command, &request, DriverData::default()) }
    }

    /// The state of a port. Ports count from 1.
    pub fn query_port(&self, port: u8) -> Result<abi::PortAttributes> {
        let mut response = abi::ExPortAttributes::default();
        let query = Command::new(method::QUERY_PORT)
            .constant(query_port::PORT_NUM, port)
            .output(query_port::RESP, &mut response);
        // SAFETY: a query holds no address and changes nothing.
        unsafe { self.execute("query the port", query) }?;
        Ok(response.legacy_resp)
    }

    /// The used slots of every port's GID table.
    pub fn query_gids(&self) -> Result<Vec<GidEntry>> {
        const ENTRY_BYTES: usize = size_of::<abi::GidEntry>();
        // The kernel fails unless all entries fit, so offer as much room as an attribute can describe.
        let mut entries = vec![abi::GidEntry::default(); usize::from(u16::MAX) / ENTRY_BYTES];
        let mut count = 0u64;
        let query = Command::new(method::QUERY_GID_TABLE)
            .constant(query_gid_table::ENTRY_SIZE, ENTRY_BYTES as u64)
            .output(query_gid_table::RESP_ENTRIES, entries.as_mut_slice())
            .output(query_gid_table::RESP_NUM_ENTRIES, &mut count);
        // SAFETY: a query holds no address and changes nothing.
        unsafe { self.execute("read the GID table", query) }?;
        Ok(entries.iter().take(count as usize).filter_map(GidEntry::from_abi).collect())
    }

    /// The descriptor that is readable while an asynchronous event waits.
    pub fn async_event_fd(&self) -> BorrowedFd<'_> {
        self.async_events.as_fd()
    }

    /// Takes the next asynchronous event, without blocking.
    pub fn take_async_event(&self) -> Result<Option<abi::AsyncEvent>> {
        const ACTION: &str = "read an asynchronous event";
        self.check_process(ACTION)?;
        read_event(self.async_event_fd()).map_err(|cause| Error::new(ACTION, cause))
    }
}

/// A kernel object, destroyed on drop.
#[derive(Debug)]
pub struct Object {
    context: Arc<Context>,
    destructor: Method,
    handle: u32,
    alive: AtomicBool,
}

impl Object {
    /// Takes ownership of `handle`, which `destructor` destroys.
    ///
    /// # Safety
    /// The handle is new, so nothing else will destroy it.
    pub unsafe fn adopt(context: &Arc<Context>, destructor: Method, handle: u32) -> Self {
        Self { context: Arc::clone(context), destructor, handle, alive: AtomicBool::new(true) }
    }

    /// The context that the object lives in.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The kernel's name for the object.
    pub fn handle(&self) -> u32 {
        self.handle
    }

    /// What a software device wants told of this queue's activity.
    pub fn attendant(&self) -> Option<Arc<dyn Attendant>> {
        self.context.file.attendant(self.destructor.object, self.handle)
    }

    /// Destroys the object now, unless that has been done. After a failure the device may still use the
    /// object's memory, which must then be leaked.
    pub fn destroy(&mut self) -> Result<()> {
        self.destroy_in_place()?;
        // The kernel reuses handles, so a later request must not name this one.
        self.handle = u32::MAX;
        Ok(())
    }

    /// Leaves the handle as it is. That is harmless once the device is gone, since nothing new can take it.
    pub(crate) fn destroy_in_place(&self) -> Result<()> {
        if !self.alive.load(Ordering::Acquire) {
            return Ok(());
        }
        // A driver's own objects number their attributes from the start of the driver's namespace.
        let namespace = self.destructor.id & 0xf000;
        let mut events_reported = [0u32; 2];
        let response: &mut [u32] = match self.destructor {
            method::CQ_DESTROY => &mut events_reported,
            method::QP_DESTROY | method::SRQ_DESTROY => &mut events_reported[..1],
            _ => &mut [],
        };
        let command = Command::new(self.destructor)
            .handle(namespace | destroy::HANDLE, self.handle)
            .output(destroy::RESP, response);
        // SAFETY: this value owns the object, and the request holds no address.
        unsafe { self.context.execute("destroy an object", command) }?;
        self.alive.store(false, Ordering::Release);
        Ok(())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // What cannot be destroyed now goes when the device file is closed.
        let _ = self.destroy();
    }
}
