//! Settings for one generation.

use std::ops::RangeInclusive;

use crate::{Error, Result};

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;

/// How an answer is sampled, and where it ends. What is not set is as the folder says. If the
/// folder does not ask for sampling, the likeliest token is taken.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    pub(super) max_tokens: Option<usize>,
    pub(super) min_tokens: usize,
    pub(super) temperature: Option<f32>,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f32>,
    pub(super) min_p: Option<f32>,
    pub(super) repetition_penalty: Option<f32>,
    pub(super) presence_penalty: f32,
    pub(super) frequency_penalty: f32,
    pub(super) seed: Option<u64>,
    pub(super) stops: Vec<String>,
    pub(super) json_schema: Option<String>,
    pub(super) logits: bool,
}

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens in the answer. By default it may fill the context.
    pub fn with_max_tokens(self, count: usize) -> Self {
        Self {
            max_tokens: Some(count),
            ..self
        }
    }

    /// The model may not end its answer before it has so many tokens.
    pub fn with_min_tokens(self, count: usize) -> Self {
        Self {
            min_tokens: count,
            ..self
        }
    }

    /// Divides the logits. With 0 the likeliest token is taken.
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self {
            temperature: Some(temperature),
            ..self
        }
    }

    /// Samples from only so many of the likeliest tokens. With 0 there is no such limit.
    pub fn with_top_k(self, count: usize) -> Self {
        Self {
            top_k: Some(count),
            ..self
        }
    }

    /// Samples from the fewest tokens that together have this probability.
    pub fn with_top_p(self, probability: f32) -> Self {
        Self {
            top_p: Some(probability),
            ..self
        }
    }

    /// Leaves out the tokens that have less than this share of the greatest probability.
    pub fn with_min_p(self, share: f32) -> Self {
        Self {
            min_p: Some(share),
            ..self
        }
    }

    /// Divides the positive logits of tokens that the prompt or the answer has already, and
    /// multiplies the negative ones.
    pub fn with_repetition_penalty(self, factor: f32) -> Self {
        Self {
            repetition_penalty: Some(factor),
            ..self
        }
    }

    /// Subtracts this from the logits of tokens that the answer has already.
    pub fn with_presence_penalty(self, penalty: f32) -> Self {
        Self {
            presence_penalty: penalty,
            ..self
        }
    }

    /// Subtracts this from a token's logit for each time that the answer has it.
    pub fn with_frequency_penalty(self, penalty: f32) -> Self {
        Self {
            frequency_penalty: penalty,
            ..self
        }
    }

    /// Makes sampling repeatable.
    pub fn with_seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Allows only an answer that fits this JSON Schema. A schema that cannot be enforced is
    /// refused. An answer that is [cut short](super::Finish::Length) is incomplete.
    pub fn with_json_schema(self, schema: &str) -> Self {
        Self {
            json_schema: Some(schema.to_owned()),
            ..self
        }
    }

    /// Whether each piece has [the logits](super::Piece::logits) that its token was picked from.
    pub fn with_logits(self, is_on: bool) -> Self {
        Self {
            logits: is_on,
            ..self
        }
    }

    /// Ends the answer before this text. It may be called for up to 64 texts.
    pub fn with_stop(mut self, text: &str) -> Self {
        self.stops.push(text.to_owned());
        self
    }

    /// These options, with a folder's where these say nothing.
    pub(super) fn or(&self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            ..self.clone()
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_range("temperature", self.temperature, 0.0..=100.0)?;
        check_range("top_p", self.top_p, 0.0..=1.0)?;
        check_range("min_p", self.min_p, 0.0..=1.0)?;
        check_range("repetition_penalty", self.repetition_penalty, 0.01..=100.0)?;
        check_range("presence_penalty", Some(self.presence_penalty), -2.0..=2.0)?;
        check_range(
            "frequency_penalty",
            Some(self.frequency_penalty),
            -2.0..=2.0,
        )?;
        let has_usable_length = |stop: &String| (1..=LONGEST_STOP).contains(&stop.len());
        let problem = if self.max_tokens == Some(0) {
            "max_tokens must be at least 1".to_owned()
        } else if self.stops.len() > MOST_STOPS || !self.stops.iter().all(has_usable_length) {
            format!("stop takes up to {MOST_STOPS} texts, each of 1 to {LONGEST_STOP} bytes")
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
    }
}

fn check_range(name: &str, value: Option<f32>, range: RangeInclusive<f32>) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => {
            let (least, most) = range.into_inner();
            Err(Error::Input(format!(
                "{name} is {value}, but must be from {least} to {most}"
            )))
        }
        _ => Ok(()),
    }
}
