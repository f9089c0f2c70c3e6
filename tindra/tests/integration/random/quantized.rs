//! Random graphs, quantized and then run on both backends.

use tindra::backend::{Backend, CompileOptions};
use tindra::ir::{Bindings, Graph, Op, Value};
use tindra::onnx::{ExportOptions, export};
use tindra::quantizer::{Engine, Failure, Method, Outcome, QuantizeOptions, Quantizer, Session};
use tindra::{Cpu, Interpreter};

use super::{Dice, agree, grower, recipe, request, run};

fn outputs(backend: &dyn Backend, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>, String> {
    run(
        backend,
        graph.clone(),
        &CompileOptions::default(),
        &[(Bindings::new(), inputs.to_vec())],
    )
    .remove(0)
}

/// The interpreter. It checks that probes, and the folding that comes before them, change no result
/// of this graph.
struct Checked(Graph);

impl Engine for Checked {
    fn load(&self, graph: Graph) -> Result<Session<'_>, Failure> {
        let is_probed = graph
            .nodes()
            .any(|node| matches!(graph.op(node), Op::Probe(_)));
        Ok(Box::new(move |inputs| {
            let actual = outputs(&Interpreter::new(), &graph, inputs)?;
            if is_probed {
                for (expected, actual) in outputs(&Interpreter::new(), &self.0, inputs)?
                    .iter()
                    .zip(&actual)
                {
                    agree(expected.tensor()?, actual.tensor()?)?;
                }
            }
            Ok(actual)
        }))
    }

    fn rewrite(&self, graph: Graph) -> Graph {
        tindra::optimize(graph)
    }
}

/// The relative L2 error, over the elements that are finite in `expected`.
fn error(expected: &Value, actual: &Value) -> f64 {
    let [expected, actual] =
        [expected, actual].map(|value| value.tensor().unwrap().to_floats().unwrap());
    let pairs = expected
        .into_iter()
        .zip(actual)
        .filter(|(expected, _)| expected.is_finite());
    let sums = pairs.fold((0.0, 0.0), |sums, (a, b)| {
        (sums.0 + (a - b) * (a - b), sums.1 + a * a)
    });
    if sums.0 == 0.0 {
        0.0
    } else {
        f64::sqrt(sums.0 / sums.1)
    }
}

#[test]
fn quantized_graphs_stay_close_to_their_originals() {
    let mut errors = Vec::new();
    for seed in super::seeds(100) {
        let graph = grower::grow(&recipe(seed));
        let (_, inputs) = request(&graph, &mut Dice::new(!seed));
        let Ok(expected) = outputs(&Interpreter::new(), &graph, &inputs) else {
            continue;
        };
        let names = graph.signature().inputs().iter().map(|port| port.name());
        let samples = vec![Vec::from_iter(
            names.zip(inputs.iter().map(|input| input.tensor().unwrap().clone())),
        )];

        let quantizer = Quantizer::new(graph.clone(), Checked(graph.clone())).unwrap();
        let settings = QuantizeOptions::new()
            .with_method(Method::MinMax)
            .with_bias_correction(false);
        let quantized = quantizer
            .profile(&samples)
            .and_then(|profile| quantizer.quantize(&profile, &samples, &settings));
        let (quantized, report) =
            quantized.unwrap_or_else(|error| panic!("seed {seed}: {error}\n{graph}"));
        if !report
            .layers()
            .iter()
            .any(|layer| layer.outcome() == Outcome::Int8)
        {
            continue;
        }
        export(&quantized, &ExportOptions::new()).unwrap();
        let plain = outputs(&Interpreter::new(), &quantized, &inputs).unwrap();
        let fast = outputs(&Cpu::new(), &tindra::optimize(quantized.clone()), &inputs).unwrap();
        for (expected, (plain, fast)) in expected.iter().zip(plain.iter().zip(&fast)) {
            // Where everything cancels, as in `x - mean(x)` for equal `x`, no error is relative.
            let numbers = expected.tensor().unwrap().to_floats().unwrap();
            if numbers.iter().all(|&x| x == 0.0) {
                let agreement = agree(plain.tensor().unwrap(), fast.tensor().unwrap());
                assert_eq!(agreement, Ok(()), "seed {seed}\n{quantized}");
                continue;
            }
            // A rounding that flips moves the result by about as much as quantizing did.
            let (plain, fast) = (error(expected, plain), error(expected, fast));
            assert!(
                !plain.is_finite() || fast <= 2.0 * plain + 1e-3,
                "seed {seed}: {fast}, not {plain}\n{quantized}"
            );
            errors.push(plain);
        }
    }
    errors.retain(|&error| error > 1e-5);
    errors.sort_by(f64::total_cmp);
    assert!(
        errors.len() >= 20 && errors[errors.len() * 9 / 10] < 0.05,
        "{errors:?}"
    );
}
