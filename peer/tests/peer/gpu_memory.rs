//! Registering a GPU's memory, by whichever route its driver and the adapter's kernel offer.

use std::io;
use std::sync::{Arc, Mutex};

use bareverbs::Driver;
use bareverbs::ErrorKind::{InvalidInput, Unsupported};
use bareverbs::uverbs::abi::ioctl::{invoke_write, method, reg_dmabuf_mr};
use bareverbs::uverbs::abi::verbs::write_command;
use bareverbs::uverbs::{Call, DeviceFile, Mapping, page_size};
use bareverbs::{Access, Device};
use bareverbs_tests::null::NullDevice;

use crate::cuda::gpu_with;
use crate::rig::assert_refused;
use crate::stand_in::{DMA_BUF, HOST_REGISTER, state};
use crate::streams::soft0;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Route {
    /// With the offset, the length and the IOVA.
    DmaBuf([u64; 3]),
    PeerMemory,
}

/// A null device that refuses the routes it lacks, as the kernel does.
#[derive(Debug, Default)]
struct Kernel {
    null: NullDevice,
    has_dma_buf: bool,
    has_peer_memory: bool,
    granted: Mutex<Vec<Route>>,
}

// SAFETY: it touches only the request itself.
unsafe impl DeviceFile for Kernel {
    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        let mut call = unsafe { Call::new(request, Driver::MLX5) }?;
        if call.method() == method::REG_DMABUF_MR {
            if !self.has_dma_buf {
                return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
            }
            let range = [reg_dmabuf_mr::OFFSET, reg_dmabuf_mr::LENGTH, reg_dmabuf_mr::IOVA];
            self.granted.lock().unwrap().push(Route::DmaBuf(range.map(|field| call.input(field).unwrap())));
            return call.created(reg_dmabuf_mr::HANDLE, 1000);
        }
        if call.method() == method::INVOKE_WRITE
            && call.constant(invoke_write::WRITE_CMD)? == u64::from(write_command::REG_MR)
        {
            if !self.has_peer_memory {
                return Err(io::Error::from_raw_os_error(libc::EFAULT));
            }
            self.granted.lock().unwrap().push(Route::PeerMemory);
        }
        // SAFETY: as above.
        unsafe { self.null.ioctl(request) }
    }

    fn mmap(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        self.null.mmap(offset, len)
    }
}

fn adapter(has_dma_buf: bool, has_peer_memory: bool) -> (Arc<Kernel>, Device) {
    let kernel = Arc::new(Kernel { has_dma_buf, has_peer_memory, ..Kernel::default() });
    (Arc::clone(&kernel), Device::from_file("null0", Driver::MLX5, kernel).unwrap())
}

#[test]
fn either_route_works_without_a_flag_and_the_lack_of_both_is_explained() {
    for case in 0..8 {
        let [gpu_exports, kernel_imports, has_peer_memory] = [1, 2, 4].map(|bit| case & bit != 0);
        let (gpu, ordinal) = gpu_with(&[HOST_REGISTER, DMA_BUF][..1 + usize::from(gpu_exports)]);
        let (kernel, device) = adapter(kernel_imports, has_peer_memory);
        let has_dma_buf = gpu_exports && kernel_imports;
        match gpu.alloc(&device, 5000, Access::WRITE) {
            Ok(buffer) => {
                let route =
                    if has_dma_buf { Route::DmaBuf([0, 5000, buffer.address()]) } else { Route::PeerMemory };
                assert_eq!((&kernel.granted.lock().unwrap()[..], buffer.len()), (&[route][..], 5000));
                let state = state(ordinal);
                assert_eq!((state.allocations.len(), &state.synchronous[..]), (1, &[buffer.address()][..]));
            }
            Err(error) => {
                let first = if gpu_exports { "not supported" } else { "lacks DMA_BUF_SUPPORTED" };
                let named = ["dma-buf", first, "nvidia-peermem", "Bad address"]
                    .map(|it| error.to_string().contains(it));
                assert!(!has_dma_buf && !has_peer_memory && named == [true; 4], "{error}");
            }
        }
        assert_eq!(state(ordinal).allocations, [], "case {case}");
    }
}

#[test]
fn a_range_that_begins_inside_a_page_is_exported_from_the_start_of_that_page() {
    let ((gpu, _), (kernel, device)) = (gpu_with(&[HOST_REGISTER, DMA_BUF]), adapter(true, false));
    let whole = gpu.alloc(&device, 2 * page_size(), Access::empty()).unwrap();
    let (address, len) = (whole.address() + 100, page_size());
    // SAFETY: the range is inside `whole`.
    let part = unsafe { gpu.register(&device, address, len, Access::READ, whole) }.unwrap();
    assert_eq!(kernel.granted.lock().unwrap()[1], Route::DmaBuf([100, len as u64, part.address()]));
    assert_refused(gpu.alloc(&device, 0, Access::empty()), InvalidInput, "cannot register 0 bytes");
    assert_refused(gpu.alloc(&device, usize::MAX, Access::empty()), InvalidInput, "cannot allocate");
}

#[test]
fn soft0_refuses_memory_that_the_cpu_cannot_touch() {
    let (gpu, _) = gpu_with(&[HOST_REGISTER]);
    assert_refused(
        gpu.alloc(&soft0(), 64, Access::empty()),
        Unsupported,
        "Host memory works through `Gpu::map`",
    );
}
