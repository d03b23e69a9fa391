//! The vfio-user socket, and the thread that keeps the device's time.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
    VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE,
    vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use super::config::{BAR_BYTES, CONFIG_BYTES, ConfigSpace, VECTORS};
use super::function::Function;
use super::{Link, Record, Summary};

/// How often the device looks at work that no doorbell will announce: receives, retries and moderation.
const TICK: Duration = Duration::from_micros(500);

/// A socket on which one ConnectX waits for QEMU. The socket is removed on drop.
pub struct Server {
    socket: vfio_user::Server,
    link: Link,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Server").field(&self.link).finish()
    }
}

impl Server {
    /// Listens on a new Unix socket. Whatever is at `path` already is left alone, and is an error.
    pub fn bind(path: impl AsRef<Path>, link: Link) -> io::Result<Self> {
        let interrupts = (0..VFIO_PCI_NUM_IRQS).map(|index| IrqInfo {
            index,
            flags: VFIO_IRQ_INFO_EVENTFD,
            count: if index == VFIO_PCI_MSIX_IRQ_INDEX { VECTORS as u32 } else { 0 },
        });
        let regions = (0..VFIO_PCI_NUM_REGIONS).map(region);
        match vfio_user::Server::new(path.as_ref(), true, interrupts.collect(), regions.collect()) {
            Ok(socket) => Ok(Self { socket, link }),
            Err(vfio_user::Error::SocketBind(cause)) => Err(cause),
            Err(vfio_user::Error::SocketPathExists) => Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                "it exists; remove it if no server is using it",
            )),
            Err(other) => Err(io::Error::other(other)),
        }
    }

    /// Accepts one client and serves it until it disconnects. The guest waits while `log` runs.
    pub fn serve(self, log: impl FnMut(&Record<'_>) + Send + 'static) -> io::Result<Summary> {
        let shared = Shared {
            state: Mutex::new(State {
                function: Function::new(self.link, Box::new(log))?,
                clock: Clock::Asleep,
            }),
            wake: Condvar::new(),
        };
        let outcome = thread::scope(|scope| {
            thread::Builder::new().name("softnic-clock".into()).spawn_scoped(scope, || shared.keep_time())?;
            match self.socket.run(&mut Backend { shared: &shared, config: ConfigSpace::new() }) {
                Err(error) if !is_disconnection(&error) => Err(io::Error::other(error)),
                _ => Ok(()),
            }
        });
        outcome.map(|()| shared.lock().function.summary())
    }
}

/// A client that is killed leaves a reply unread, which resets the connection.
fn is_disconnection(error: &vfio_user::Error) -> bool {
    match error {
        vfio_user::Error::StreamWrite(cause) => {
            matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        }
        vfio_user::Error::ReceiveWithFd(cause) => cause.errno() == libc::ECONNRESET,
        _ => false,
    }
}

fn region(index: u32) -> ServerRegion {
    let size = match index {
        VFIO_PCI_BAR0_REGION_INDEX => BAR_BYTES,
        VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_BYTES as u64,
        _ => 0,
    };
    let flags = if size == 0 { 0 } else { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE };
    let argsz = size_of::<vfio_region_info>() as u32;
    let region_info = vfio_region_info { argsz, flags, index, size, ..Default::default() };
    ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Clock {
    Asleep,
    Ticking,
    Stopped,
}

struct State {
    function: Function,
    clock: Clock,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_time(&self) {
        loop {
            let asleep = |state: &mut State| state.clock == Clock::Asleep;
            let mut state = self.wake.wait_while(self.lock(), asleep).unwrap_or_else(PoisonError::into_inner);
            if state.clock == Clock::Stopped {
                return;
            }
            let is_busy = state.function.tick();
            if !state.function.has_pending_work() {
                state.clock = Clock::Asleep;
                continue;
            }
            drop(state);
            if is_busy { thread::yield_now() } else { thread::sleep(TICK) }
        }
    }
}

struct Backend<'a> {
    shared: &'a Shared,
    config: ConfigSpace,
}

impl Drop for Backend<'_> {
    fn drop(&mut self) {
        self.shared.lock().clock = Clock::Stopped;
        self.shared.wake.notify_one();
    }
}

fn outside(region: u32, offset: u64) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("offset {offset:#x} is outside region {region}"))
}

impl ServerBackend for Backend<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        match region {
            VFIO_PCI_BAR0_REGION_INDEX if offset < BAR_BYTES => {
                self.shared.lock().function.read(offset, data)
            }
            VFIO_PCI_CONFIG_REGION_INDEX => data
                .copy_from_slice(self.config.at(offset, data.len()).ok_or_else(|| outside(region, offset))?),
            _ => return Err(outside(region, offset)),
        }
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        match region {
            VFIO_PCI_BAR0_REGION_INDEX if offset < BAR_BYTES => {
                let mut state = self.shared.lock();
                state.function.write(offset, data);
                if state.clock == Clock::Asleep && state.function.has_pending_work() {
                    state.clock = Clock::Ticking;
                    self.shared.wake.notify_one();
                }
            }
            VFIO_PCI_CONFIG_REGION_INDEX => self
                .config
                .at(offset, data.len())
                .ok_or_else(|| outside(region, offset))?
                .copy_from_slice(data),
            _ => return Err(outside(region, offset)),
        }
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        len: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        match file {
            Some(file) if flags.contains(DmaMapFlags::WRITE) => {
                self.shared.lock().function.memory().map(address, len, &file, offset)
            }
            // A ROM, in which no driver puts a queue.
            _ => Ok(()),
        }
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, len: u64) -> io::Result<()> {
        let (address, len) =
            if flags.contains(DmaUnmapFlags::UNMAP_ALL) { (0, u64::MAX) } else { (address, len) };
        self.shared.lock().function.memory().unmap(address, len);
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.shared.lock().function.reset()
    }

    fn set_irqs(
        &mut self,
        index: u32,
        _flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        if index == VFIO_PCI_MSIX_IRQ_INDEX {
            // A count of 0 turns every vector off.
            let (start, count) = if count == 0 { (0, VECTORS) } else { (start as usize, count as usize) };
            self.shared.lock().function.connect_vectors(start, count, files);
        }
        Ok(())
    }
}
