//! Picks a token from logits. The steps come in transformers' order: penalties, temperature, top-k,
//! top-p and min-p.

use std::collections::HashMap;

use super::GenerateOptions;
use crate::{Error, Result};

/// A token whose scaled logit is this far below the greatest has a chance of less than 1e-13.
const NEGLIGIBLE: f32 = -30.0;
/// The compiler turns a loop over so many values into vector instructions.
const LANES: usize = 16;

pub(super) struct Sampler {
    options: GenerateOptions,
    dice: fastrand::Rng,
    /// How often the answer has each token. Those that only the prompt has are here with 0.
    counts: HashMap<u32, u32>,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// Its probability, relative to that of the likeliest.
    weight: f32,
}

impl Sampler {
    pub(super) fn new(options: GenerateOptions, prompt: &[u32]) -> Self {
        let penalises_prompt = options
            .repetition_penalty
            .is_some_and(|factor| factor != 1.0);
        let penalised = if penalises_prompt { prompt } else { &[] };
        Self {
            dice: options
                .seed
                .map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            counts: penalised.iter().map(|&token| (token, 0)).collect(),
            options,
        }
    }

    pub(super) fn pick(&mut self, logits: &mut [f32]) -> Result<u32> {
        self.penalise(logits);
        let greatest = greatest(logits);
        if !greatest.is_finite() {
            return Err(Error::Unsuitable(
                "gave logits that are not finite".to_owned(),
            ));
        }
        let token = match self.options.temperature {
            Some(temperature) if temperature > 0.0 => {
                let candidates = self.candidates(logits, greatest, temperature);
                self.draw(&candidates)
            }
            _ => logits
                .iter()
                .position(|&logit| logit == greatest)
                .unwrap_or(0) as u32,
        };
        *self.counts.entry(token).or_default() += 1;
        Ok(token)
    }

    fn penalise(&self, logits: &mut [f32]) {
        let factor = self.options.repetition_penalty.unwrap_or(1.0);
        for (&token, &count) in &self.counts {
            let Some(logit) = logits.get_mut(token as usize) else {
                continue;
            };
            *logit = if *logit > 0.0 {
                *logit / factor
            } else {
                *logit * factor
            };
            *logit -= count.min(1) as f32 * self.options.presence_penalty;
            *logit -= count as f32 * self.options.frequency_penalty;
        }
    }

    /// The tokens that may be drawn. The likeliest is always among them.
    fn candidates(&self, logits: &[f32], greatest: f32, temperature: f32) -> Vec<Candidate> {
        let weigh = |(token, logit): (u32, &f32)| {
            let scaled = (logit - greatest) / temperature;
            (scaled > NEGLIGIBLE).then(|| Candidate {
                token,
                weight: scaled.exp(),
            })
        };
        let mut candidates: Vec<Candidate> = (0..).zip(logits).filter_map(weigh).collect();
        if let Some(count) = self
            .options
            .top_k
            .filter(|count| (1..candidates.len()).contains(count))
        {
            candidates.select_nth_unstable_by(count, likelier_first);
            candidates.truncate(count);
            // A seed gives the same token only if the order is the same.
            candidates.sort_unstable_by(likelier_first);
        }
        if let Some(probability) = self.options.top_p.filter(|&probability| probability < 1.0) {
            keep_nucleus(&mut candidates, probability);
        }
        let least = self.options.min_p.unwrap_or(0.0);
        candidates.retain(|candidate| candidate.weight >= least);
        candidates
    }

    fn draw(&mut self, candidates: &[Candidate]) -> u32 {
        let mut left = self.dice.f64() * total(candidates);
        let drawn = candidates.iter().find(|candidate| {
            left -= f64::from(candidate.weight);
            left < 0.0
        });
        drawn.unwrap_or(&candidates[0]).token
    }
}

fn likelier_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token))
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates
        .iter()
        .map(|candidate| f64::from(candidate.weight))
        .sum()
}

/// Keeps the fewest candidates that together have this probability.
fn keep_nucleus(candidates: &mut Vec<Candidate>, probability: f32) {
    let total = total(candidates);
    let mut wanted = total * f64::from(probability);
    // Candidates this light cannot make up the rest even all together, and so need no sorting.
    let light = ((total - wanted) / candidates.len() as f64).min(1.0);
    candidates.retain(|candidate| f64::from(candidate.weight) >= light);
    candidates.sort_unstable_by(likelier_first);
    let last = candidates.iter().position(|candidate| {
        wanted -= f64::from(candidate.weight);
        wanted <= 0.0
    });
    candidates.truncate(last.map_or(candidates.len(), |last| last + 1));
}

/// It is NaN if any logit is.
fn greatest(logits: &[f32]) -> f32 {
    let greater = |a: f32, b: f32| if b > a || b.is_nan() { b } else { a };
    let (blocks, rest) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for block in blocks {
        lanes = std::array::from_fn(|lane| greater(lanes[lane], block[lane]));
    }
    lanes
        .iter()
        .chain(rest)
        .copied()
        .fold(f32::NEG_INFINITY, greater)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens is drawn, whose probabilities are 0.1, 0.4, 0.2 and 0.3.
    fn shares(options: GenerateOptions) -> [f32; 4] {
        let mut sampler = Sampler::new(options.with_seed(1), &[]);
        let mut shares = [0.0; 4];
        for _ in 0..10_000 {
            let token = sampler
                .pick(&mut [0.1f32, 0.4, 0.2, 0.3].map(f32::ln))
                .unwrap();
            shares[token as usize] += 1e-4;
        }
        shares
    }

    #[test]
    fn tokens_are_drawn_in_proportion_from_those_that_are_left() {
        let warm = || GenerateOptions::new().with_temperature(1.0);
        for (options, weights) in [
            (GenerateOptions::new(), [0.0, 1.0, 0.0, 0.0]),
            (warm(), [1.0, 4.0, 2.0, 3.0]),
            (warm().with_temperature(0.5), [1.0, 16.0, 4.0, 9.0]),
            (warm().with_temperature(1e-40), [0.0, 1.0, 0.0, 0.0]),
            (warm().with_top_k(2), [0.0, 4.0, 0.0, 3.0]),
            (warm().with_top_p(0.75), [0.0, 4.0, 2.0, 3.0]),
            (warm().with_top_p(0.0), [0.0, 1.0, 0.0, 0.0]),
            (warm().with_top_k(3).with_top_p(0.75), [0.0, 4.0, 0.0, 3.0]),
            (warm().with_min_p(0.6), [0.0, 4.0, 0.0, 3.0]),
        ] {
            let sum: f32 = weights.iter().sum();
            for (share, weight) in shares(options.clone()).into_iter().zip(weights) {
                let tolerance = if weight == 0.0 { 0.0 } else { 0.02 };
                assert!((share - weight / sum).abs() <= tolerance, "{options:?}");
            }
        }
    }

    #[test]
    fn penalties_count_the_answer_and_only_one_of_them_the_prompt() {
        let options = GenerateOptions::new()
            .with_repetition_penalty(2.0)
            .with_presence_penalty(0.5)
            .with_frequency_penalty(0.25);
        let mut sampler = Sampler::new(options, &[0, 1]);
        for _ in 0..2 {
            assert_eq!(sampler.pick(&mut [0.0, 0.0, 9.0, 0.0]), Ok(2));
        }
        let mut logits = [4.0, -4.0, 8.0, 1.0];
        sampler.penalise(&mut logits);
        assert_eq!(logits, [2.0, -8.0, 3.0, 1.0]);
    }

    #[test]
    fn a_nan_anywhere_is_an_error() {
        for at in 0..40 {
            let mut logits = [1.0; 40];
            logits[at] = f32::NAN;
            assert!(
                Sampler::new(GenerateOptions::new(), &[])
                    .pick(&mut logits)
                    .is_err()
            );
        }
    }
}
