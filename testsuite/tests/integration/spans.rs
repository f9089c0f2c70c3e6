use std::sync::{Arc, Mutex};

use tindra_interpreter::Interpreter;
use tindra_ir::op::UnaryOp;
use tindra_ir::{Builder, DType, Tensor, TensorType};
use tindra_runtime::{Context, Host, LoadOptions, LocalDevice, RunOptions};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;

/// Each span's ancestors and its own name.
#[derive(Clone, Default)]
struct Paths(Arc<Mutex<Vec<String>>>);

impl Layer<Registry> for Paths {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: layer::Context<'_, Registry>) {
        let names: Vec<_> = context
            .span(id)
            .unwrap()
            .scope()
            .from_root()
            .map(|span| span.name())
            .collect();
        self.0.lock().unwrap().push(names.join("/"));
    }
}

#[test]
fn a_request_nests_under_its_caller_on_any_thread() {
    let paths = Paths::default();
    tracing::subscriber::set_global_default(Registry::default().with(paths.clone())).unwrap();
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::scalar(DType::F32)).unwrap();
    let y = builder.unary(UnaryOp::Neg, x).unwrap();
    builder.output("y", y).unwrap();
    let host = Host::builder()
        .device(LocalDevice::new("main", Arc::new(Interpreter::new())))
        .build()
        .unwrap();
    let network = host
        .add("main", builder.finish().unwrap(), &LoadOptions::new())
        .unwrap();

    tracing::info_span!("caller").in_scope(|| {
        let mut context = Context::from_iter([("x", Tensor::scalar(1f32))]);
        network.run(&mut context, &RunOptions::new()).unwrap();
        network
            .submit(context, &RunOptions::new())
            .wait()
            .into_result()
            .unwrap();
    });
    let paths = paths.0.lock().unwrap();
    let ours: Vec<_> = paths
        .iter()
        .filter_map(|path| path.strip_prefix("caller/"))
        .collect();
    assert_eq!(
        ours,
        [
            "request",
            "request/queued",
            "request/partition",
            "request/partition/operator"
        ]
        .repeat(2)
    );
}
