//! A stand-in for the CUDA driver, written from `cuda.h`. Each stream is a thread that interprets its batches with
//! plain loads and stores. It refuses what the header forbids, and its device pointers are not host addresses.
//!
//! It needs only `std`, and exports the driver's names, so it also builds alone as a `libcuda.so.1`.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::os::fd::IntoRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

const INVALID_VALUE: i32 = 1;
const INVALID_DEVICE: i32 = 101;
const INVALID_CONTEXT: i32 = 201;
const NOT_READY: i32 = 600;
const ALREADY_REGISTERED: i32 = 712;
const NOT_REGISTERED: i32 = 713;
const NOT_PERMITTED: i32 = 800;
const NOT_SUPPORTED: i32 = 801;

/// Device attributes.
pub const FLUSH: i32 = 98;
pub const HOST_REGISTER: i32 = 99;
pub const STORES_64: i32 = 122;
pub const NOR: i32 = 123;
pub const DMA_BUF: i32 = 124;
pub const EVERYTHING: &[i32] = &[FLUSH, HOST_REGISTER, STORES_64, NOR, DMA_BUF];

/// What tells a device pointer from the host address.
pub const DEVICE_BIT: u64 = 1 << 60;

/// A stream memory operation: its type, address, value and flags.
pub type Operation = (u32, u64, u64, u32);

/// One GPU: how it behaves, and what it has been asked.
#[derive(Default)]
pub struct State {
    pub attributes: Vec<i32>,
    pub refuses_io_memory: bool,
    /// It refuses batches once it has this many.
    pub batch_limit: Option<usize>,
    pub batches: Vec<Vec<Operation>>,
    /// The first address, the length and the flags of each registration.
    pub registered: Vec<(u64, u64, u32)>,
    pub allocations: Vec<(u64, u64)>,
    pub synchronous: Vec<u64>,
    pub retained: i32,
    pub streams: i32,
}

impl State {
    fn reaches(&self, pointer: u64) -> bool {
        let address = pointer ^ DEVICE_BIT;
        self.registered.iter().any(|&(start, len, _)| (start..start + len).contains(&address))
    }

    fn check(&self, (kind, pointer, _, flags): Operation) -> i32 {
        let has = |attribute| self.attributes.contains(&attribute);
        let (is_valid, is_supported) = match kind {
            1 => (flags & !(1 << 30) < 4, (flags & 3 != 3 || has(NOR)) && (flags >> 30 == 0 || has(FLUSH))),
            2 => (true, flags == 0),
            5 => (pointer % 8 == 0, flags == 0 && has(STORES_64)),
            _ => (false, true),
        };
        match is_valid && pointer % 4 == 0 && self.reaches(pointer) {
            true if is_supported => 0,
            true => NOT_SUPPORTED,
            false => INVALID_VALUE,
        }
    }
}

type Context = &'static Mutex<State>;

fn new_gpu(attributes: &[i32]) -> Context {
    Box::leak(Box::new(Mutex::new(State { attributes: attributes.to_vec(), ..State::default() })))
}

static GPUS: LazyLock<Mutex<Vec<Context>>> = LazyLock::new(|| Mutex::new(vec![new_gpu(EVERYTHING)]));
thread_local!(static CURRENT: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) });

/// Adds a GPU, and returns its ordinal.
pub fn plug_in(attributes: &[i32]) -> u32 {
    let mut gpus = GPUS.lock().unwrap();
    gpus.push(new_gpu(attributes));
    gpus.len() as u32 - 1
}

fn context(ordinal: u32) -> Context {
    GPUS.lock().unwrap()[ordinal as usize]
}

pub fn state(ordinal: u32) -> MutexGuard<'static, State> {
    context(ordinal).lock().unwrap()
}

fn in_context(call: impl FnOnce(&mut State) -> i32) -> i32 {
    CURRENT.with_borrow(|stack| stack.last().map_or(INVALID_CONTEXT, |gpu| call(&mut gpu.lock().unwrap())))
}

fn store<T>(result: &mut T, value: T) -> i32 {
    *result = value;
    0
}

type Work = Box<dyn FnOnce() + Send>;

pub struct Stream {
    queue: Sender<Work>,
    pending: Arc<AtomicUsize>,
    /// What queries report once it is not 0, as after a kernel's crash.
    pub fault: AtomicI32,
}

impl Stream {
    fn push(&self, work: impl FnOnce() + Send + 'static) -> i32 {
        self.pending.fetch_add(1, SeqCst);
        self.queue.send(Box::new(work)).map_or(INVALID_VALUE, |()| 0)
    }
}

/// The word behind a device pointer, which must still be registered.
fn word(gpu: Context, pointer: u64) -> &'static AtomicU32 {
    assert!(gpu.lock().unwrap().reaches(pointer), "the stream touches {pointer:#x}, which is not registered");
    // SAFETY: registered memory is mapped.
    unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut((pointer ^ DEVICE_BIT) as usize)) }
}

fn interpret(gpu: Context, (kind, pointer, value, flags): Operation) {
    let is_over = |found: u32| match flags & 3 {
        0 => found.wrapping_sub(value as u32) as i32 >= 0,
        1 => found == value as u32,
        2 => found & value as u32 != 0,
        _ => !(found | value as u32) != 0,
    };
    match kind {
        1 => {
            while !is_over(word(gpu, pointer).load(SeqCst)) {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
        2 => word(gpu, pointer).store(value as u32, SeqCst),
        // SAFETY: the address has been checked for alignment.
        _ => unsafe { AtomicU64::from_ptr(word(gpu, pointer).as_ptr().cast()) }.store(value, SeqCst),
    }
}

macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $type),*) -> i32 $body
        )*

        pub fn find(name: &CStr) -> Option<NonNull<c_void>> {
            match name.to_str().ok()? {
                $(stringify!($name) => NonNull::new($name as *mut c_void),)*
                _ => None,
            }
        }
    };
}

exports! {
    fn cuInit(flags: u32) { if flags == 0 { 0 } else { INVALID_VALUE } }
    fn cuGetErrorName(status: i32, name: &mut *const c_char) {
        match status {
            INVALID_VALUE => store(name, c"CUDA_ERROR_INVALID_VALUE".as_ptr()),
            INVALID_DEVICE => store(name, c"CUDA_ERROR_INVALID_DEVICE".as_ptr()),
            NOT_PERMITTED => store(name, c"CUDA_ERROR_NOT_PERMITTED".as_ptr()),
            _ => store(name, ptr::null()) + INVALID_VALUE,
        }
    }
    fn cuDeviceGet(device: &mut u32, ordinal: u32) {
        if (ordinal as usize) < GPUS.lock().unwrap().len() { store(device, ordinal) } else { INVALID_DEVICE }
    }
    fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: u32) {
        store(value, state(device).attributes.contains(&attribute).into())
    }
    fn cuDevicePrimaryCtxRetain(result: &mut Option<Context>, device: u32) {
        state(device).retained += 1;
        store(result, Some(context(device)))
    }
    fn cuDevicePrimaryCtxRelease_v2(device: u32) {
        state(device).retained -= 1;
        0
    }
    fn cuCtxPushCurrent_v2(context: Context) {
        CURRENT.with_borrow_mut(|stack| stack.push(context));
        0
    }
    fn cuCtxPopCurrent_v2(result: &mut Option<Context>) { store(result, CURRENT.with_borrow_mut(Vec::pop)) }
    fn cuMemHostRegister_v2(start: u64, len: u64, flags: u32) {
        in_context(|gpu| {
            if gpu.registered.iter().any(|&(other, size, _)| other < start + len && start < other + size) {
                return ALREADY_REGISTERED;
            }
            if flags & 4 != 0 && gpu.refuses_io_memory {
                return NOT_PERMITTED;
            }
            gpu.registered.push((start, len, flags));
            0
        })
    }
    fn cuMemHostUnregister(start: u64) {
        in_context(|gpu| gpu.registered.extract_if(.., |run| run.0 == start).next().map_or(NOT_REGISTERED, |_| 0))
    }
    fn cuMemHostGetDevicePointer_v2(result: &mut u64, address: u64, flags: u32) {
        let pointer = address ^ DEVICE_BIT;
        in_context(|gpu| if flags == 0 && gpu.reaches(pointer) { store(result, pointer) } else { INVALID_VALUE })
    }
    fn cuStreamCreate(result: &mut *mut Stream, _flags: u32) {
        in_context(|gpu| {
            let ((queue, jobs), pending) = (channel::<Work>(), Arc::new(AtomicUsize::new(0)));
            let stream = Stream { queue, pending: Arc::clone(&pending), fault: AtomicI32::new(0) };
            std::thread::spawn(move || {
                for work in jobs {
                    work();
                    pending.fetch_sub(1, SeqCst);
                }
            });
            gpu.streams += 1;
            store(result, Box::into_raw(Box::new(stream)))
        })
    }
    fn cuStreamDestroy_v2(_stream: Box<Stream>) {
        in_context(|gpu| {
            gpu.streams -= 1;
            0
        })
    }
    fn cuStreamQuery(stream: &Stream) {
        in_context(|_| match stream.fault.load(SeqCst) {
            0 if stream.pending.load(SeqCst) > 0 => NOT_READY,
            status => status,
        })
    }
    fn cuStreamBatchMemOp_v2(stream: &Stream, count: u32, parameters: *const [u64; 6], flags: u32) {
        in_context(|gpu| {
            if count >= 256 || flags != 0 || gpu.batch_limit == Some(gpu.batches.len()) {
                return INVALID_VALUE;
            }
            // SAFETY: the caller passes that many.
            let parameters = unsafe { std::slice::from_raw_parts(parameters, count as usize) };
            let batch: Vec<_> = parameters.iter().map(|it| (it[0] as u32, it[1], it[2], it[3] as u32)).collect();
            if let Some(refusal) = batch.iter().map(|&it| gpu.check(it)).find(|&status| status != 0) {
                return refusal;
            }
            gpu.batches.push(batch.clone());
            let context = CURRENT.with_borrow(|stack| stack[stack.len() - 1]);
            stream.push(move || batch.into_iter().for_each(|operation| interpret(context, operation)))
        })
    }
    // Its memory has addresses and no bytes, so any access by the CPU crashes.
    fn cuMemAlloc_v2(result: &mut u64, len: u64) {
        in_context(|gpu| {
            let address = (1 << 56) + ((gpu.allocations.len() as u64) << 32) + 512;
            gpu.allocations.push((address, len));
            store(result, address)
        })
    }
    fn cuMemFree_v2(address: u64) {
        in_context(|gpu| gpu.allocations.extract_if(.., |it| it.0 == address).next().map_or(INVALID_VALUE, |_| 0))
    }
    fn cuPointerSetAttribute(value: &u32, attribute: i32, address: u64) {
        in_context(|gpu| {
            gpu.synchronous.extend((attribute == 6 && *value == 1).then_some(address));
            0
        })
    }
    fn cuMemGetHandleForAddressRange(file: &mut i32, start: u64, len: u64, kind: i32, flags: u64) {
        in_context(|gpu| {
            let is_inside = gpu.allocations.iter().any(|&(first, size)| first <= start && start + len <= first + size);
            if !gpu.attributes.contains(&DMA_BUF) {
                return NOT_SUPPORTED;
            }
            if !is_inside || !(start | len).is_multiple_of(4096) || (kind, flags) != (1, 0) {
                return INVALID_VALUE;
            }
            store(file, std::fs::File::open("/dev/null").unwrap().into_raw_fd())
        })
    }
    // It runs no PTX, and takes every kernel for the example's `add_one`.
    fn cuModuleLoadData(module: &mut usize, _image: *const c_char) { in_context(|_| store(module, 1)) }
    fn cuModuleGetFunction(function: &mut usize, _module: usize, _name: *const c_char) { store(function, 1) }
    fn cuLaunchKernel(
        _function: usize, _grid_x: u32, _grid_y: u32, _grid_z: u32, threads: u32, _block_y: u32, _block_z: u32,
        _shared_bytes: u32, stream: &Stream, arguments: &[&u64; 2], _extra: usize
    ) {
        let (gpu, [output, input]) = (CURRENT.with_borrow(|stack| stack[stack.len() - 1]), arguments.map(|it| *it));
        stream.push(move || {
            for offset in (0..u64::from(threads)).map(|thread| thread * 4) {
                word(gpu, output + offset).store(word(gpu, input + offset).load(SeqCst) + 1, SeqCst);
            }
        })
    }
}
