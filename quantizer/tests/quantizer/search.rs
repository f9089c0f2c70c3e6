//! Choosing by the error on the samples.

use tindra_ir::Graph;
use tindra_ir::op::BinaryOp;
use tindra_quantizer::{Error, Method, Outcome, QuantizeOptions, Quantizer};

use crate::net::{Interpreted, Net, Sample, edited, quantize, random, samples};

/// Two branches lose much of their own result, to a channel that is huge and unused. Only `harmful`
/// matters to the sum.
fn uneven() -> Graph {
    let mut net = Net::new(&[8]);
    let first = net.dense("first", net.x, 8);
    let [harmful, harmless] =
        [("harmful", 60.0, 1.0), ("harmless", 600.0, 1e-4)].map(|(name, gain, share)| {
            let gains = net.constant(edited(random(1, &[8]), |gains| gains[0] = gain));
            let input = net.binary(&format!("{name}.input"), BinaryOp::Mul, first, gains);
            let quieten = |w: &mut [f32]| {
                w.iter_mut()
                    .enumerate()
                    .for_each(|(i, w)| *w *= if i < 8 { 0.0 } else { share })
            };
            let weights = net.constant(edited(random(2, &[8, 8]), quieten));
            net.product(name, input, weights)
        });
    let sum = net.binary("sum", BinaryOp::Add, harmful, harmless);
    let y = net.dense("last", sum, 8);
    net.finish(y)
}

#[test]
fn the_report_lists_the_layers_that_lose_most_first() {
    let report = quantize(&uneven(), &samples(&[8]), &QuantizeOptions::new()).report;
    let layers: Vec<_> = report
        .layers()
        .iter()
        .map(|layer| (layer.name(), layer.error().unwrap() > 0.05))
        .collect();
    assert_eq!(layers[..2], [("harmless", true), ("harmful", true)]);
    assert!(layers.len() == 4 && !layers[2].1);
}

#[test]
fn a_limit_keeps_in_float_only_what_harms_the_output() {
    let in_float = |limit: f64| {
        let quantized = quantize(
            &uneven(),
            &samples(&[8]),
            &QuantizeOptions::new().with_max_error(limit),
        );
        assert!(
            quantized.error <= limit,
            "{} exceeds {limit}",
            quantized.error
        );
        let layers = ["first", "harmful", "harmless", "last"];
        Vec::from_iter(
            layers
                .into_iter()
                .filter(|layer| quantized.outcome(layer) == Outcome::Harmful),
        )
    };
    assert_eq!(in_float(1.0), [""; 0]);
    assert_eq!(in_float(0.02), ["harmful"]);
    assert_eq!(in_float(1e-3), ["first", "harmful", "last"]);
    assert_eq!(in_float(0.0).len(), 4);
}

#[test]
fn outliers_are_clipped_only_if_that_helps() {
    let method = |outlier_weight: f32| {
        let mut net = Net::new(&[32]);
        let weights = net.constant(edited(random(1, &[32, 4]), |w| w[..4].fill(outlier_weight)));
        let y = net.product("y", net.x, weights);
        let samples = vec![vec![("x", edited(random(2, &[400, 32]), |x| x[0] = 9.0))]];
        quantize(&net.finish(y), &samples, &QuantizeOptions::new())
            .report
            .method()
    };
    assert_ne!(method(0.0), Method::MinMax);
    assert_eq!(method(1.0), Method::MinMax);
}

#[test]
fn the_default_is_nearly_as_good_as_any_method_with_corrected_biases() {
    for seed in 0..4 {
        // Input 0 has an outlier that is harmless to clip. Input 1 is 0, and its large weights
        // coarsen the others, whose drift hides the gain from clipping until it is corrected.
        let weights = edited(random(seed, &[32, 4]), |w| {
            w[..4].fill(0.0);
            w[4..8].fill(20.0);
        });
        let sample = |number: u64| {
            edited(random(100 + number, &[100, 32]), |x| {
                x.iter_mut().for_each(|x| *x = 3.0 + 0.1 * *x);
                x.iter_mut().skip(1).step_by(32).for_each(|x| *x = 0.0);
                x[0] = 12.0;
            })
        };
        let mut net = Net::new(&[32]);
        let weights = net.constant(weights);
        let product = net.product("product", net.x, weights);
        let bias = net.constant(random(9, &[4]));
        let y = net.binary("y", BinaryOp::Add, product, bias);
        let graph = net.finish(y);
        let samples = Vec::from_iter((0..4).map(|number| vec![("x", sample(number))]));
        let error = |options| quantize(&graph, &samples, &options).error;
        let chosen = error(QuantizeOptions::new());
        for method in [Method::MinMax, Method::LeastSquares, Method::Kl] {
            let other = error(QuantizeOptions::new().with_method(method));
            assert!(0.95 * chosen <= other, "seed {seed}, {method}");
        }
    }
}

#[test]
fn biases_cancel_the_drift_of_rounded_weights() {
    let mut net = Net::new(&[16, 4, 4]);
    let y = net.conv("y", net.x, 4);
    // Pixels far from 0, on a grid that quantizing keeps exactly.
    let bright = |seed| {
        edited(random(seed, &[1, 16, 4, 4]), |x| {
            x.iter_mut().for_each(|x| *x = (245.0 + 10.0 * *x).round())
        })
    };
    let [seen, unseen] =
        [0..4, 4..8].map(|seeds| Vec::from_iter(seeds.map(|seed| vec![("x", bright(seed))])));
    let graph = net.finish(y);
    let [corrected, kept] = [true, false].map(|correct| {
        crate::net::error(
            &graph,
            &quantize(
                &graph,
                &seen,
                &QuantizeOptions::new().with_bias_correction(correct),
            )
            .graph,
            &unseen,
        )
    });
    assert!(corrected < 0.8 * kept, "{corrected} against {kept}");
}

#[test]
fn without_samples_nothing_is_measured() {
    let (quantizer, none) = (
        Quantizer::new(uneven(), Interpreted).unwrap(),
        Vec::<Sample>::new(),
    );
    let profile = quantizer.profile(&samples(&[8])).unwrap();
    let (graph, report) = quantizer
        .quantize(&profile, &none, &QuantizeOptions::new())
        .unwrap();
    let measured = quantize(
        &uneven(),
        &samples(&[8]),
        &QuantizeOptions::new()
            .with_method(Method::MinMax)
            .with_bias_correction(false),
    );
    assert_eq!(
        (graph.to_string(), report.outputs().count()),
        (measured.graph.to_string(), 0)
    );
    assert!(matches!(
        quantizer.quantize(&profile, &none, &QuantizeOptions::new().with_max_error(0.1)),
        Err(Error::Settings(_))
    ));
    assert!(
        quantizer
            .check_settings(&QuantizeOptions::new().with_max_error(f64::NAN))
            .is_err()
    );
}
