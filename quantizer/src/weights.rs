//! Rounds weights to int8 and biases to int32.

use std::collections::HashMap;

use tindra_ir::{Constant, Result, Tensor};

use crate::layer::{Layer, Role, floats};
use crate::{Parameters, QuantizeOptions};

/// Half of int32's range, which leaves the other half for the sum that a bias is added to.
const LARGEST_BIAS: f64 = (1 << 30) as f64;

/// What is known of a layer's weights without reading them again.
pub struct Weights {
    /// The greatest magnitude at each position along the layer's axis.
    peaks: Vec<f32>,
}

/// A bias in steps of the input's scale times the weights'.
pub struct Bias {
    pub integers: Vec<i32>,
    pub scales: Vec<f32>,
}

impl Weights {
    /// `None` for weights that are not finite, and for a table in which a mask's huge numbers would
    /// flatten the others.
    pub fn survey(layer: &Layer) -> Result<Option<Self>> {
        let (elements, (positions, length)) = (floats(&layer.weights)?, layer.runs());
        if !elements.iter().all(|x| x.is_finite()) {
            return Ok(None);
        }
        let runs = || elements.chunks(length).zip((0..positions).cycle());
        let mut peaks = vec![0f32; positions];
        runs().for_each(|(run, position)| {
            peaks[position] = run
                .iter()
                .fold(peaks[position], |peak, x| peak.max(x.abs()))
        });
        let is_flattened = |x: f32, peak: f32| x != 0.0 && x.abs() < peak / 4096.0;
        let flattened = || {
            runs()
                .map(|(run, at)| run.iter().filter(|&&x| is_flattened(x, peaks[at])).count())
                .sum::<usize>()
        };
        let is_masked = layer.role == Role::Table && flattened() > elements.len() / 4;
        Ok((!is_masked).then_some(Self { peaks }))
    }

    /// One scale for each channel, or one for all.
    ///
    /// With the input's scale and a bias, a channel whose weights are next to nothing gets a scale
    /// at which its bias still fits int32.
    pub fn scales(&self, options: &QuantizeOptions, biased: Option<(f32, &[f32])>) -> Vec<f32> {
        let largest = if options.reduces_range { 64.0 } else { 127.0 };
        if options.is_per_tensor {
            return vec![
                options
                    .scheme
                    .scale(f64::from(self.peaks.iter().copied().fold(0.0, f32::max)) / largest),
            ];
        }
        let scale = |(channel, &peak): (usize, &f32)| {
            let least =
                biased
                    .filter(|(_, bias)| bias[channel] != 0.0)
                    .map_or(0.0, |(input, bias)| {
                        // The margin covers the rounding of both scales.
                        1.001
                            * (f64::from(bias[channel].abs()) / LARGEST_BIAS)
                                .max(f32::MIN_POSITIVE.into())
                            / f64::from(input)
                    });
            options.scheme.scale(least.max(f64::from(peak) / largest))
        };
        self.peaks.iter().enumerate().map(scale).collect()
    }
}

impl Bias {
    /// `None` if it does not fit.
    pub fn new(bias: &[f32], input_scale: f32, weight_scales: &[f32]) -> Option<Self> {
        let scales: Vec<f32> = weight_scales
            .iter()
            .map(|scale| input_scale * scale)
            .collect();
        let round = |(&x, &scale): (&f32, &f32)| {
            let steps = if x == 0.0 {
                0.0
            } else {
                (f64::from(x) / f64::from(scale)).round_ties_even()
            };
            (steps.abs() <= LARGEST_BIAS && scale > 0.0 && scale.is_finite())
                .then_some(steps as i32)
        };
        Some(Self {
            integers: bias
                .iter()
                .zip(scales.iter().cycle())
                .map(round)
                .collect::<Option<_>>()?,
            scales,
        })
    }
}

/// Rounded weights, so that layers which share weights go on sharing them, and trials do not round
/// them again.
#[derive(Default)]
pub struct Rounded(HashMap<(usize, Option<usize>, Vec<u32>), Constant>);

impl Rounded {
    pub fn get(&mut self, layer: &Layer, scales: &[f32]) -> Result<Constant> {
        let axis = (scales.len() > 1).then_some(layer.axis);
        let key = (
            layer.weights.identity(),
            axis,
            scales.iter().map(|scale| scale.to_bits()).collect(),
        );
        if let Some(rounded) = self.0.get(&key) {
            return Ok(rounded.clone());
        }
        let elements = floats(&layer.weights)?;
        let mut integers = Vec::with_capacity(elements.len());
        for (run, &scale) in elements.chunks(layer.runs().1).zip(scales.iter().cycle()) {
            integers.extend(run.iter().map(|&x| Parameters::new(scale, 0).quantize(x)));
        }
        let rounded = Constant::from(Tensor::from_vec(layer.weights.shape(), integers)?);
        Ok(self.0.entry(key).or_insert(rounded).clone())
    }
}
