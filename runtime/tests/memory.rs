//! Runs that need more memory than was planned, on a device whose memory is limited.

use std::sync::{Arc, Mutex};

use tindra_interpreter::Interpreter;
use tindra_ir::op::Probe;
use tindra_ir::{Builder, DType, Graph, NodeId, Op, Tensor, TensorType};
use tindra_runtime::backend::device::{Datum, DeviceInfo, Instance, Job};
use tindra_runtime::backend::{self, Backend, CompileOptions, Memory, Program};
use tindra_runtime::{Context, Device, Error, Host, LoadOptions, Network, Pending, RunOptions};

const LIMIT: usize = 1_600_000;

/// Keeps each job for the test to finish. It plans no memory.
#[derive(Clone, Default)]
struct Held(Arc<Mutex<Vec<Job>>>);

impl Backend for Held {
    fn name(&self) -> &str {
        "held"
    }

    fn supports(&self, _: &Graph, _: NodeId) -> Result<(), String> {
        Ok(())
    }

    fn compile(
        &self,
        graph: Graph,
        options: &CompileOptions<'_>,
    ) -> backend::Result<Arc<dyn Program>> {
        Interpreter::new().compile(graph, options)
    }

    fn estimate_memory(&self, _: &Graph, _: &CompileOptions<'_>) -> backend::Result<Memory> {
        Ok(Memory::default())
    }
}

impl Device for Held {
    fn name(&self) -> &str {
        "held"
    }

    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::default().with_memory(LIMIT)
    }

    fn load(&self, _: &Arc<dyn Program>) -> backend::Result<Box<dyn Instance>> {
        Ok(Box::new(self.clone()))
    }

    fn memory_in_use(&self) -> usize {
        0
    }
}

impl Instance for Held {
    fn run(&self, job: Job) {
        let mut jobs = self.0.lock().unwrap();
        jobs.push(job);
        assert!(jobs.iter().map(Job::memory_limit).sum::<usize>() <= LIMIT);
    }

    fn evict(&self) {}
}

impl Held {
    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Ends the oldest job as a runner would that needs `needed` bytes and gives `output_bytes`.
    /// Returns whether it succeeded.
    fn attempt(&self, needed: usize, output_bytes: usize) -> bool {
        let mut job = self.0.lock().unwrap().remove(0);
        let limit = job.memory_limit();
        if needed > limit {
            job.finish(Err(backend::Error::out_of_memory(limit + 1, limit)));
            return false;
        }
        let output = Tensor::zeros(DType::I64, &[1, output_bytes / 8]).unwrap();
        job.operands().outputs[0] = Datum::Host(output.into());
        job.finish(Ok(()));
        true
    }

    /// Ends jobs until there is none, and counts them.
    fn attempts(&self, needed: usize) -> usize {
        let mut attempts = 0;
        while self.count() > 0 {
            self.attempt(needed, 0);
            attempts += 1;
        }
        attempts
    }
}

fn nonzero(build: impl FnOnce(&mut Builder, tindra_ir::ValueId) -> tindra_ir::ValueId) -> Graph {
    let mut builder = Builder::new();
    let x = builder
        .input("x", TensorType::new(DType::F32, [4]))
        .unwrap();
    let indices = builder.add(Op::NonZero, &[x]).unwrap();
    builder.name_value(indices, "indices");
    let y = build(&mut builder, indices);
    builder.output("y", y).unwrap();
    builder.finish().unwrap()
}

fn load(graph: Graph, options: LoadOptions) -> (Held, Network) {
    let device = Held::default();
    let host = Host::builder()
        .threads(0)
        .device(device.clone())
        .build()
        .unwrap();
    let options = options.with_slots(4);
    (device, host.add("main", graph, &options).unwrap())
}

fn submit(network: &Network, priority: i32) -> Pending {
    let context = Context::from_iter([("x", Tensor::vector(vec![1f32; 4]))]);
    network.submit(context, &RunOptions::new().with_priority(priority))
}

#[test]
fn a_run_may_use_nearly_all_that_is_free_and_the_next_starts_with_that() {
    let (device, network) = load(nonzero(|_, x| x), LoadOptions::new());
    for attempts in [5, 1] {
        let pending = submit(&network, 0);
        assert_eq!(device.attempts(LIMIT * 9 / 10), attempts);
        assert_eq!(pending.wait().result, Ok(()));
    }
    let pending = submit(&network, 0);
    device.attempts(LIMIT);
    assert!(matches!(
        pending.wait().result,
        Err(Error::OutOfMemory { .. })
    ));
}

#[test]
fn runs_that_fit_only_alone_take_turns() {
    let (device, network) = load(nonzero(|_, x| x), LoadOptions::new());
    let requests = [(); 4].map(|()| submit(&network, 0));
    assert_eq!(device.count(), 4);
    device.attempts(LIMIT * 6 / 10);
    for pending in requests {
        assert_eq!(pending.wait().result, Ok(()));
    }
}

/// A user's code must not run twice, so such a run gets all that it can at once.
fn probed() -> Graph {
    nonzero(|builder, x| {
        builder.node(Op::Probe(Probe::new(|_| ())), &[x]).unwrap();
        x
    })
}

#[test]
fn waiters_start_by_priority_unless_they_are_cancelled() {
    let (device, network) = load(probed(), LoadOptions::new());
    let [first, bulk, cancelled, urgent] = [0, 0, 9, 5].map(|priority| submit(&network, priority));
    cancelled.ticket().cancel();
    assert_eq!(cancelled.wait().result, Err(Error::Cancelled));
    for pending in [first, urgent, bulk] {
        assert_eq!(device.count(), 1);
        assert!(device.attempt(LIMIT * 9 / 10, 0) && pending.is_finished());
    }

    let pending = submit(&network, 0);
    assert_eq!(device.attempts(LIMIT), 1);
    assert!(matches!(
        pending.wait().result,
        Err(Error::OutOfMemory { .. })
    ));
}

#[test]
fn a_value_between_partitions_counts_until_its_request_ends() {
    let graph = nonzero(|builder, x| builder.transpose(x, &[1, 0]).unwrap());
    let partition = |name| tindra_runtime::PartitionConfig::new(name).with_logical_devices([0]);
    let config = tindra_runtime::Config::new(["first", "second"].map(partition));
    let mode = tindra_runtime::Mode::Configured(config.with_node("indices", 0));
    let (device, network) = load(graph, LoadOptions::new().with_partitioning(mode));

    // The second partition also needs room for its input and its output, at their real sizes.
    for (crossing, fits) in [(LIMIT / 10, false), (8, true)] {
        let pending = submit(&network, 0);
        while !device.attempt(crossing, crossing) {}
        device.attempts(LIMIT * 8 / 10);
        assert_eq!(pending.wait().result.is_ok(), fits);
    }
}
