//! Runs kernel, send, wait, kernel on one CUDA stream, many times over, with the CPU only queueing ahead.
//!
//!     cargo run --release -p bareverbs-peer --features cuda --example cuda_stream -- DEVICE
//!
//! With `soft0` for DEVICE it needs a GPU and no adapter. The messages are then in host memory.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use bareverbs::{Access, CqOptions, Device, Error, ErrorKind, QpOptions, Request, Result, Sink};
use bareverbs_peer::cuda::{CudaExecutor, Gpu};
use bareverbs_peer::{List, Op, Position};

const ROUNDS: u32 = 100;
const WORDS: u32 = 256;
const BYTES: usize = WORDS as usize * size_of::<u32>();
const PATIENCE: Duration = Duration::from_secs(60);

/// `output[thread] = input[thread] + 1`
const PTX: &CStr = c"
.version 6.3
.target sm_60
.address_size 64
.visible .entry add_one(.param .u64 output, .param .u64 input) {
    .reg .u32 %thread, %word;
    .reg .u64 %offset, %output, %input;
    ld.param.u64 %output, [output];
    ld.param.u64 %input, [input];
    mov.u32 %thread, %tid.x;
    mul.wide.u32 %offset, %thread, 4;
    add.u64 %output, %output, %offset;
    add.u64 %input, %input, %offset;
    ld.volatile.u32 %word, [%input];
    add.u32 %word, %word, 1;
    st.volatile.u32 [%output], %word;
    ret;
}";

fn main() -> Result<()> {
    let Some(name) = std::env::args().nth(1) else {
        eprintln!("usage: cuda_stream DEVICE, such as mlx5_0 or soft0");
        std::process::exit(2);
    };
    run(&Device::open(&name)?, &Gpu::open(0)?)?;
    println!("{ROUNDS} rounds of kernel, send, wait, kernel verified on {name}");
    Ok(())
}

pub(crate) fn run(device: &Device, gpu: &Gpu) -> Result<()> {
    if device.info().is_software() || !gpu.sees_remote_writes() {
        let (outgoing, incoming) =
            (device.expose(BYTES, Access::empty())?, device.expose(BYTES, Access::empty())?);
        let mapped = [gpu.map(&outgoing)?, gpu.map(&incoming)?];
        exchange(device, gpu, (outgoing, mapped[0].device_pointer()), (incoming, mapped[1].device_pointer()))
    } else {
        let on_gpu =
            || gpu.alloc(device, BYTES, Access::empty()).map(|buffer| (buffer.clone(), buffer.address()));
        exchange(device, gpu, on_gpu()?, on_gpu()?)
    }
}

/// Each message is a buffer for the adapter, and the pointer at which kernels find the same bytes.
fn exchange<B: Sink + Clone>(
    device: &Device,
    gpu: &Gpu,
    outgoing: (B, u64),
    incoming: (B, u64),
) -> Result<()> {
    let peer = gpu.peer();
    let mut sends = device.completion_queue(1024)?;
    let mut receives = peer.completion_queue(device, &CqOptions::new())?;
    let mut sender = peer.queue_pair(device, &sends, &QpOptions::new())?;
    let mut receiver = peer.queue_pair(device, &receives, &QpOptions::new())?;
    sender.connect(&receiver.endpoint())?;
    receiver.connect(&sender.endpoint())?;

    let words = |plus: u32| (0..WORDS).flat_map(|word| (word + plus).to_ne_bytes()).collect::<Vec<_>>();
    let state = device.expose(BYTES, Access::empty())?;
    state.write(0, &words(0))?;
    let (mapped_state, kernel) = (gpu.map(&state)?, Kernel::load(gpu)?);
    let mut executor = gpu.executor()?;
    let (mut list, mut storage) = (List::new(peer), [Op::default(); 3]);
    for round in 0..ROUNDS.into() {
        receiver.post_receive(round, incoming.0.clone())?;
        sender.post(Request::send(outgoing.0.clone()))?;
        list.send(sender.commit(&mut storage)?);
        list.wait(receives.peek(Position::Absolute(round), &mut storage)?);

        kernel.launch(gpu, &executor, outgoing.1, mapped_state.device_pointer())?;
        executor.submit(&mut list)?;
        kernel.launch(gpu, &executor, mapped_state.device_pointer(), incoming.1)?;
    }
    executor.synchronize(PATIENCE)?;

    // The stream has only learnt that the requests completed, not how.
    for _ in 0..ROUNDS {
        sends.wait(PATIENCE)?.check()?;
        receives.wait(PATIENCE)?.check()?;
    }
    let mut found = vec![0; BYTES];
    state.read(0, &mut found)?;
    assert_eq!(found, words(2 * ROUNDS), "each round adds one before the send and one after the wait");
    Ok(())
}

/// Your program would launch its kernels through whichever CUDA binding it already uses.
struct Kernel {
    function: Handle,
    launch: Launch,
}

type Handle = *mut c_void;
type Load = unsafe extern "C" fn(*mut Handle, *const c_char) -> c_int;
type Find = unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int;
#[rustfmt::skip]
type Launch = unsafe extern "C" fn(
    Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut u64, *mut Handle,
) -> c_int;

impl Kernel {
    fn load(gpu: &Gpu) -> Result<Self> {
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: these are the signatures in `cuda.h`, and the results go to locals.
        unsafe {
            let load = transmute::<NonNull<c_void>, Load>(gpu.symbol(c"cuModuleLoadData")?);
            let find = transmute::<NonNull<c_void>, Find>(gpu.symbol(c"cuModuleGetFunction")?);
            check(gpu.with_context(|| load(&mut module, PTX.as_ptr()))?)?;
            check(gpu.with_context(|| find(&mut function, module, c"add_one".as_ptr()))?)?;
            Ok(Self {
                function,
                launch: transmute::<NonNull<c_void>, Launch>(gpu.symbol(c"cuLaunchKernel")?),
            })
        }
    }

    fn launch(&self, gpu: &Gpu, executor: &CudaExecutor, mut output: u64, mut input: u64) -> Result<()> {
        let mut arguments = [&raw mut output, &raw mut input];
        // SAFETY: both pointers are to `WORDS` words that outlive the stream's work.
        check(gpu.with_context(|| unsafe {
            (self.launch)(
                self.function,
                1,
                1,
                1,
                WORDS,
                1,
                1,
                0,
                executor.stream(),
                arguments.as_mut_ptr(),
                null_mut(),
            )
        })?)
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::new(ErrorKind::System, format_args!("CUDA error {status}"))) }
}
