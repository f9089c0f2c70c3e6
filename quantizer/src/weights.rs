//! Rounds weights to int8 and biases to int32.

use std::collections::HashMap;

use tindra_ir::{Constant, Result, Tensor};

use crate::layer::{Layer, LayerRole, floats};
use crate::{Parameters, QuantizeOptions};

/// Half of int32's range, which leaves the other half for the sum that a bias is added to.
const LARGEST_BIAS: f64 = (1 << 30) as f64;

/// What is known of a layer's weights without reading them again.
pub struct WeightRanges {
    /// The greatest magnitude at each position along the layer's axis.
    peaks: Vec<f32>,
}

/// A bias in steps of the input's scale times the weights'.
pub struct IntegerBias {
    pub integers: Vec<i32>,
    pub scales: Vec<f32>,
}

impl WeightRanges {
    /// `None` for weights that are not finite, and for a table in which a mask's huge numbers would
    /// flatten the others.
    pub fn of(layer: &Layer) -> Result<Option<Self>> {
        let elements = floats(&layer.weights)?;
        if !elements.iter().all(|x| x.is_finite()) {
            return Ok(None);
        }
        // Each run of consecutive weights, with its position along the layer's axis.
        let runs = elements
            .chunks(layer.run_length())
            .zip((0..layer.axis_length()).cycle());
        let mut peaks = vec![0f32; layer.axis_length()];
        for (run, position) in runs.clone() {
            peaks[position] = run.iter().map(|x| x.abs()).fold(peaks[position], f32::max);
        }

        if layer.role == LayerRole::Table {
            // Count the numbers that are far below one step of their row's scale.
            let mut flattened = 0;
            for (run, position) in runs {
                let is_tiny = |x: &&f32| **x != 0.0 && x.abs() < peaks[position] / 4096.0;
                flattened += run.iter().filter(is_tiny).count();
            }
            if flattened > elements.len() / 4 {
                return Ok(None);
            }
        }
        Ok(Some(Self { peaks }))
    }

    /// One scale for each channel, or one for all.
    ///
    /// With the input's scale and a bias, a channel whose weights are next to nothing gets a scale
    /// at which its bias still fits int32.
    pub fn scales(
        &self,
        options: &QuantizeOptions,
        input_scale_and_bias: Option<(f32, &[f32])>,
    ) -> Vec<f32> {
        let largest_integer = if options.reduces_range { 64.0 } else { 127.0 };
        if options.is_per_tensor {
            let peak = self.peaks.iter().copied().fold(0.0, f32::max);
            return vec![options.scheme.scale(f64::from(peak) / largest_integer)];
        }
        let mut scales = Vec::with_capacity(self.peaks.len());
        for (channel, &peak) in self.peaks.iter().enumerate() {
            let mut step = f64::from(peak) / largest_integer;
            if let Some((input_scale, bias)) = input_scale_and_bias
                && bias[channel] != 0.0
            {
                let least_bias_step = f64::from(bias[channel].abs()) / LARGEST_BIAS;
                let least_bias_step = least_bias_step.max(f32::MIN_POSITIVE.into());
                // The margin covers the rounding of both scales.
                step = step.max(1.001 * least_bias_step / f64::from(input_scale));
            }
            scales.push(options.scheme.scale(step));
        }
        scales
    }
}

impl IntegerBias {
    /// `None` if it does not fit.
    pub fn new(bias: &[f32], input_scale: f32, weight_scales: &[f32]) -> Option<Self> {
        let scales: Vec<f32> = weight_scales
            .iter()
            .map(|scale| input_scale * scale)
            .collect();
        let mut integers = Vec::with_capacity(bias.len());
        // A single scale stands for every channel.
        for (&x, &scale) in bias.iter().zip(scales.iter().cycle()) {
            let steps = (f64::from(x) / f64::from(scale)).round_ties_even();
            let fits = steps.abs() <= LARGEST_BIAS && scale > 0.0 && scale.is_finite();
            if !fits {
                return None;
            }
            integers.push(steps as i32);
        }
        Some(Self { integers, scales })
    }
}

/// Rounded weights, so that layers which share weights go on sharing them, and trials do not round
/// them again.
#[derive(Default)]
pub struct WeightCache(HashMap<RoundingKey, Constant>);

#[derive(PartialEq, Eq, Hash)]
struct RoundingKey {
    /// The identity of the float weights.
    weights: usize,
    /// `None` if there is only one scale.
    axis: Option<usize>,
    scale_bits: Vec<u32>,
}

impl WeightCache {
    pub fn get(&mut self, layer: &Layer, scales: &[f32]) -> Result<Constant> {
        let key = RoundingKey {
            weights: layer.weights.identity(),
            axis: (scales.len() > 1).then_some(layer.axis),
            scale_bits: scales.iter().map(|scale| scale.to_bits()).collect(),
        };
        if let Some(rounded) = self.0.get(&key) {
            return Ok(rounded.clone());
        }
        let elements = floats(&layer.weights)?;
        let mut integers = Vec::with_capacity(elements.len());
        for (run, &scale) in elements
            .chunks(layer.run_length())
            .zip(scales.iter().cycle())
        {
            integers.extend(run.iter().map(|&x| Parameters::new(scale, 0).quantize(x)));
        }
        let rounded = Constant::from(Tensor::from_vec(layer.weights.shape(), integers)?);
        Ok(self.0.entry(key).or_insert(rounded).clone())
    }
}
