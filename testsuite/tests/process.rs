//! What a host does to its whole process: threads, wake-ups, allocations and memory. Nothing else
//! may run meanwhile, so this binary runs its checks one after another.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use tindra_cpu::Cpu;
use tindra_ir::op::UnaryOp;
use tindra_ir::{Builder, DType, Dim, Graph, Tensor, TensorType};
use tindra_runtime::{Context, Host, LoadOptions, LocalDevice, Network, RunOptions};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        ALLOCATED_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

type Checked<T = ()> = Result<T, Failed>;

const WIDTH: usize = 16;

/// `x[rows, 16]` through some layers.
fn layers(count: usize, every_output: bool) -> Checked<Graph> {
    let mut builder = Builder::new();
    let mut x = builder.input(
        "x",
        TensorType::new(DType::F32, [Dim::symbol("rows"), WIDTH.into()]),
    )?;
    for layer in 1..=count {
        let weights = builder.constant(Tensor::from_vec(
            &[WIDTH, WIDTH],
            vec![0.03f32; WIDTH * WIDTH],
        )?)?;
        let product = builder.matmul(x, weights)?;
        x = builder.unary(UnaryOp::Relu, product)?;
        if every_output || layer == count {
            builder.output(&format!("y{layer}"), x)?;
        }
    }
    Ok(builder.finish()?)
}

fn host() -> Checked<Host> {
    Ok(Host::builder()
        .threads(2)
        .device(LocalDevice::new("cpu", Arc::new(Cpu::new())))
        .build()?)
}

fn rows(count: usize) -> Checked<Context> {
    Ok(Context::from_iter([(
        "x",
        Tensor::from_vec(&[count, WIDTH], vec![1f32; count * WIDTH])?,
    )]))
}

fn run(network: &Network, count: usize) -> Checked {
    Ok(network.run(&mut rows(count)?, &RunOptions::new())?)
}

/// A field of each of the process's threads.
fn of_threads(field: &str) -> Vec<String> {
    let threads = std::fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten();
    let others = threads.filter(|thread| thread.file_name() != *std::process::id().to_string());
    let statuses =
        others.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
    statuses
        .filter_map(|status| {
            Some(
                status
                    .lines()
                    .find_map(|line| line.strip_prefix(field))?
                    .trim()
                    .into(),
            )
        })
        .collect()
}

fn threads() -> usize {
    of_threads("Name:").len()
}

fn resident_mb() -> Checked<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kilobytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(kilobytes.ok_or("no VmRSS")?.parse::<usize>()? >> 10)
}

fn eventually(happened: impl Fn() -> bool) -> Checked {
    let start = Instant::now();
    while !happened() {
        if start.elapsed() > Duration::from_secs(30) {
            return Err("it never happened".into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn no_thread_is_left() -> Checked {
    eventually(|| threads() == 0)?;
    let network = host()?.add("main", layers(1, false)?, &LoadOptions::new())?;
    network
        .submit(
            rows(1)?,
            &RunOptions::new().with_timeout(Duration::from_secs(600)),
        )
        .wait()
        .into_result()?;
    assert_eq!(threads(), 3, "two workers and the timer");
    drop(network);
    eventually(|| threads() == 0)
}

fn idle_threads_do_not_wake() -> Checked {
    let network = host()?.add("main", layers(2, false)?, &LoadOptions::new())?;
    network
        .submit(
            rows(5000)?,
            &RunOptions::new().with_timeout(Duration::from_secs(600)),
        )
        .wait()
        .into_result()?;
    let activity = || {
        [
            "State:",
            "voluntary_ctxt_switches:",
            "nonvoluntary_ctxt_switches:",
        ]
        .map(of_threads)
    };
    eventually(|| {
        let before = activity();
        std::thread::sleep(Duration::from_millis(20));
        before[0].iter().all(|state| state.starts_with('S')) && before == activity()
    })?;
    let asleep = activity();
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(activity(), asleep);
    Ok(())
}

fn a_hundred_models_have_the_threads_of_one() -> Checked {
    eventually(|| threads() == 0)?;
    let (host, graph) = (host()?, layers(2, false)?);
    let networks = host.add_module(
        (0..100).map(|index| (index.to_string(), graph.clone())),
        &LoadOptions::new(),
    )?;
    networks.iter().try_for_each(|network| run(network, 500))?;
    assert_eq!(threads(), 2);
    Ok(())
}

fn memory_levels_off_and_its_peak_can_be_released() -> Checked {
    let host = host()?;
    let network = host.add("main", layers(3, false)?, &LoadOptions::new())?;
    (1..=50).try_for_each(|count| run(&network, count))?;
    let level = resident_mb()?;
    (0..10_000).try_for_each(|step| run(&network, 1 + step * 7 % 50))?;
    assert!(resident_mb()? <= level + 2);

    run(&network, 1 << 18)?;
    run(&network, 1)?;
    host.release_idle_memory();
    run(&network, 1)?;
    assert!(
        resident_mb()? <= level + 4,
        "{} MB are left of a level of {level}",
        resident_mb()?
    );
    Ok(())
}

fn a_warm_request_allocates_the_same_for_any_model() -> Checked {
    let cost = |layer_count, row_count| -> Checked<_> {
        let network = host()?.add("main", layers(layer_count, true)?, &LoadOptions::new())?;
        let (mut context, options) = (rows(row_count)?, RunOptions::new());
        let counters = || [&ALLOCATIONS, &ALLOCATED_BYTES].map(|counter| counter.load(Relaxed));
        // The least of many, since threads allocate once as they start.
        let mut least = [usize::MAX; 2];
        for _ in 0..20 {
            let before = counters();
            network.run(&mut context, &options)?;
            least = least.min([counters()[0] - before[0], counters()[1] - before[1]]);
        }
        Ok(least)
    };
    assert_eq!(cost(40, 300)?, cost(1, 1)?);
    Ok(())
}

fn main() -> ExitCode {
    macro_rules! trials {
        ($($check:ident),*) => { vec![$(Trial::test(stringify!($check), $check)),*] };
    }
    let on_linux = trials![
        no_thread_is_left,
        idle_threads_do_not_wake,
        a_hundred_models_have_the_threads_of_one,
        memory_levels_off_and_its_peak_can_be_released
    ];
    let mut trials = trials![a_warm_request_allocates_the_same_for_any_model];
    trials.extend(
        on_linux
            .into_iter()
            .map(|trial| trial.with_ignored_flag(!cfg!(target_os = "linux"))),
    );
    libtest_mimic::run(
        &Arguments {
            test_threads: Some(1),
            ..Arguments::from_args()
        },
        trials,
    )
    .exit_code()
}
