//! Schemes, rounding and calibration.

use tindra_quantizer::{Method, Parameters, Scheme, Statistics};

const SCHEMES: [Scheme; 3] = [Scheme::Asymmetric, Scheme::Symmetric, Scheme::PowerOfTwo];

#[test]
fn asymmetric_ranges_include_zero() {
    assert_eq!(
        Parameters::covering(-1.0, 3.0, Scheme::Asymmetric),
        Parameters::new(4.0 / 255.0, -64)
    );
    assert_eq!(
        Parameters::covering(2.0, 6.0, Scheme::Asymmetric),
        Parameters::new(6.0 / 255.0, -128)
    );
    assert!(Parameters::covering(0.0, 0.0, Scheme::Asymmetric).scale() > 0.0);
}

#[test]
fn symmetric_and_power_of_two() {
    assert_eq!(
        Parameters::covering(-1.0, 3.0, Scheme::Symmetric),
        Parameters::new(3.0 / 127.0, 0)
    );
    assert_eq!(
        Parameters::covering(-1.0, 3.0, Scheme::PowerOfTwo),
        Parameters::new(1.0 / 32.0, 0)
    );
    assert_eq!(
        Parameters::covering(-127.0, 3.0, Scheme::PowerOfTwo),
        Parameters::new(1.0, 0)
    );
}

#[test]
fn rounding_is_half_to_even_and_saturates() {
    assert_eq!(
        [0.25, 0.75, 100.0, -100.0].map(|x| Parameters::new(0.5, 0).quantize(x)),
        [0, 2, 127, -128]
    );
    assert_eq!(
        Parameters::new(0.5, 1).quantize(0.25),
        1,
        "the zero point is added after rounding"
    );
}

#[test]
fn any_finite_range_is_covered_and_has_an_exact_zero() {
    let ends = [f32::MIN, -3.0, -1e-44, 0.0, 1e-44, 1e-20, 0.1, f32::MAX];
    for (index, &min) in ends.iter().enumerate() {
        for (&max, scheme) in ends[index..]
            .iter()
            .flat_map(|max| SCHEMES.map(|scheme| (max, scheme)))
        {
            let parameters = Parameters::covering(min, max, scheme);
            assert!(parameters.scale().is_normal() && parameters.scale() > 0.0);
            assert_eq!(parameters.dequantize(parameters.quantize(0.0)), 0.0);
            for end in [min, max] {
                let steps =
                    f64::from(parameters.quantize(end)) - f64::from(parameters.zero_point());
                let exact = f64::from(end) / f64::from(parameters.scale());
                assert!(
                    (steps - exact).abs() <= 0.501,
                    "{end} in {min}..{max}, {scheme:?}"
                );
            }
        }
    }
}

fn seen(numbers: impl IntoIterator<Item = f32>) -> Statistics {
    let mut statistics = Statistics::default();
    statistics.observe(&Vec::from_iter(numbers));
    statistics
}

#[test]
fn calibration_clips_an_outlier_and_keeps_the_bulk() {
    let mut rng = fastrand::Rng::with_seed(1);
    let bulk = (0..400_000).map(|_| (0..3).map(|_| rng.f32() * 2.0 - 1.0).sum());
    let statistics = seen(bulk.chain([20.0]));
    for scheme in [Scheme::Asymmetric, Scheme::Symmetric] {
        let greatest = |method: Method| method.parameters(&statistics, scheme).dequantize(127);
        assert!((19.9..20.1).contains(&greatest(Method::MinMax)));
        assert!(
            (2.5..6.0).contains(&greatest(Method::Kl)),
            "{}",
            greatest(Method::Kl)
        );
        assert!(
            (2.5..16.0).contains(&greatest(Method::LeastSquares)),
            "{}",
            greatest(Method::LeastSquares)
        );
    }
}

#[test]
fn calibration_clips_nothing_without_outliers() {
    let even = seen((0..=100_000).map(|i| i as f32 / 25_000.0 - 1.0));
    for statistics in [
        even,
        seen([-1.0, 0.0, 3.0]),
        seen([3.0; 500].into_iter().chain([-1.0])),
    ] {
        for method in [Method::Kl, Method::LeastSquares] {
            let scale = method.parameters(&statistics, Scheme::Asymmetric).scale();
            assert!((scale * 255.0 - 4.0).abs() < 0.04, "{method} gives {scale}");
        }
    }
}

#[test]
fn a_histogram_counts_what_plain_counting_does_in_any_order() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let numbers: Vec<f32> = match seed % 4 {
            0 => (0..60).map(|_| f32::from_bits(rng.u32(..))).collect(),
            1 => (0..60).map(|_| f32::from_bits(rng.u32(..5))).collect(),
            _ => (0..60)
                .map(|i| (rng.f32() - 0.3) * 1.2f32.powi(i))
                .collect(),
        };
        let mut statistics = Statistics::default();
        numbers
            .chunks(7)
            .for_each(|chunk| statistics.observe(chunk));
        assert_eq!(statistics, seen(numbers.iter().rev().copied()));

        let bins: Vec<(f64, u64)> = statistics.histogram().collect();
        assert!(bins.len() <= 2048 && (seed % 4 == 1 || bins.len() > 1024));
        let half = (bins[1].0 - bins[0].0) / 2.0;
        for (centre, count) in bins {
            let is_inside =
                |x: &&f32| **x != 0.0 && (centre - half..centre + half).contains(&f64::from(**x));
            assert_eq!(numbers.iter().filter(is_inside).count() as u64, count);
        }
    }
}
