//! The engine's end of a generation: its tokens so far, and how it picks the next.

use std::sync::Arc;
use std::time::Instant;

use tindra::RunOptions;

use super::sampling::Sampler;
use super::schema::Constraint;
use super::vocabulary::Vocabulary;
use super::writing::{Detokenizer, Stops};
use super::{Finish, GenerateOptions, Generator, Piece};
use crate::{Error, Result};

pub(super) struct Stream {
    pub(super) priority: i32,
    pub(super) deadline: Option<Instant>,
    /// The prompt, and the answer so far.
    pub(super) tokens: Vec<u32>,
    /// How many tokens its first cache came with.
    pub(super) reused_tokens: Option<usize>,
    /// The number of the last step that it took part in.
    pub(super) last_step: u64,
    /// The fewest and the most tokens that it may end with, the prompt included.
    least_length: usize,
    most_length: usize,
    /// The model's own, and the special tokens that are stop strings, since those have no text.
    end_tokens: Vec<u32>,
    sampler: Sampler,
    constraint: Option<Constraint>,
    gives_logits: bool,
    vocabulary: Arc<Vocabulary>,
    detokenizer: Detokenizer,
    stops: Stops,
    pieces: flume::Sender<Result<Piece>>,
}

impl Stream {
    pub(super) fn new(
        generator: &Generator,
        prompt: Vec<u32>,
        options: &GenerateOptions,
        run: &RunOptions,
        pieces: flume::Sender<Result<Piece>>,
    ) -> Result<Self> {
        let shared = &generator.0;
        let vocabulary = shared.vocabulary.clone();
        let schema = options.json_schema.as_ref();
        let constraint = schema.map(|schema| shared.schemas.compile(schema, &vocabulary));
        let most_length = prompt
            .len()
            .saturating_add(options.max_tokens.unwrap_or(usize::MAX));
        let stopping = options
            .stops
            .iter()
            .filter_map(|stop| vocabulary.special_token(stop));
        Ok(Self {
            end_tokens: stopping
                .chain(vocabulary.end_tokens.iter().copied())
                .collect(),
            priority: run.priority(),
            deadline: run.deadline_from(Instant::now()),
            reused_tokens: None,
            last_step: 0,
            least_length: prompt.len().saturating_add(options.min_tokens),
            most_length: most_length.min(generator.context_length()),
            sampler: Sampler::new(options.or(&shared.settings.defaults), &prompt),
            constraint: constraint.transpose()?,
            gives_logits: options.logits,
            detokenizer: Detokenizer::new(&prompt, &vocabulary)?,
            stops: Stops::new(options.stops.clone()),
            tokens: prompt,
            vocabulary,
            pieces,
        })
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.pieces.is_disconnected()
    }

    pub(super) fn fail(&self, error: Error) {
        _ = self.pieces.send(Err(error));
    }

    /// Picks the next token, and sends its piece. Returns whether the answer goes on.
    pub(super) fn advance(&mut self, logits: &[f32]) -> bool {
        let piece = self
            .pick(logits)
            .and_then(|(token, is_end)| self.write(token, is_end, logits));
        let goes_on = piece.as_ref().is_ok_and(|piece| piece.finish.is_none());
        self.pieces.send(piece).is_ok() && goes_on
    }

    /// Returns a token, and whether it completes the answer.
    fn pick(&mut self, logits: &[f32]) -> Result<(u32, bool)> {
        let mut logits = logits.to_vec();
        let end_tokens = &self.end_tokens;
        if let Some(constraint) = &mut self.constraint {
            constraint.rule_out(&mut logits)?;
        } else if self.tokens.len() < self.least_length {
            for &token in end_tokens {
                if let Some(logit) = logits.get_mut(token as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        let token = self.sampler.pick(&mut logits)?;
        self.tokens.push(token);
        let is_end = match &mut self.constraint {
            _ if end_tokens.contains(&token) => true,
            Some(constraint) => constraint.advance(token)?,
            None => false,
        };
        Ok((token, is_end))
    }

    fn write(&mut self, token: u32, is_end: bool, logits: &[f32]) -> Result<Piece> {
        let is_full = self.tokens.len() >= self.most_length;
        let mut text = String::new();
        if !self.end_tokens.contains(&token) {
            text = self.detokenizer.push(token, &self.vocabulary)?;
        }
        if is_end || is_full {
            text += &self.detokenizer.rest(&self.vocabulary)?;
        }
        let (text, is_stopped) = self.stops.push(&text, is_end || is_full);
        let finish = if is_end || is_stopped {
            Some(Finish::Stop)
        } else {
            is_full.then_some(Finish::Length)
        };
        Ok(Piece {
            token,
            text,
            finish,
            reused_tokens: self.reused_tokens.unwrap_or(0),
            logits: if self.gives_logits {
                logits.to_vec()
            } else {
                Vec::new()
            },
        })
    }
}
