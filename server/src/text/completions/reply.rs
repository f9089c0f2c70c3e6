//! Writes a completion in OpenAI's forms.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use tindra_text::{Finish, Piece};

use super::Route;

/// What all parts of one answer have in common, and its counts so far.
pub(super) struct Reply {
    route: Route,
    id: String,
    created: u64,
    model: String,
    prompt_tokens: usize,
    reused_tokens: usize,
    answer_tokens: usize,
    finish: Option<&'static str>,
}

impl Reply {
    pub(super) fn new(route: Route, model: &str, prompt_tokens: usize) -> Self {
        let prefix = match route {
            Route::Chat => "chatcmpl",
            Route::Plain => "cmpl",
        };
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        Self {
            route,
            id: format!("{prefix}-{:032x}", fastrand::u128(..)),
            created: now.unwrap_or_default().as_secs(),
            model: model.to_owned(),
            prompt_tokens,
            reused_tokens: 0,
            answer_tokens: 0,
            finish: None,
        }
    }

    pub(super) fn count(&mut self, piece: &Piece) {
        self.answer_tokens += 1;
        self.reused_tokens = piece.reused_tokens;
        self.finish = piece.finish.map(|finish| match finish {
            Finish::Length => "length",
            _ => "stop",
        });
    }

    pub(super) fn whole(&self, text: &str) -> Value {
        let message = json!({"role": "assistant", "content": text, "refusal": null});
        let choice = self.choice(text, "message", message);
        let mut reply = self.with_choices("chat.completion", vec![choice]);
        reply["usage"] = self.usage();
        reply
    }

    /// The chunk for the piece that was counted last.
    pub(super) fn chunk(&self, text: &str) -> Value {
        let mut delta = json!({"content": text});
        if self.answer_tokens == 1 {
            delta["role"] = "assistant".into();
        }
        self.with_choices(
            "chat.completion.chunk",
            vec![self.choice(text, "delta", delta)],
        )
    }

    pub(super) fn usage_chunk(&self) -> Value {
        let mut chunk = self.with_choices("chat.completion.chunk", Vec::new());
        chunk["usage"] = self.usage();
        chunk
    }

    /// A chat's choice has `message` under the name `field`, and a plain one has the text.
    fn choice(&self, text: &str, field: &str, message: Value) -> Value {
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": self.finish});
        match self.route {
            Route::Chat => choice[field] = message,
            Route::Plain => choice["text"] = text.into(),
        }
        choice
    }

    fn with_choices(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = match self.route {
            Route::Chat => chat_object,
            Route::Plain => "text_completion",
        };
        json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        })
    }

    fn usage(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.answer_tokens,
            "total_tokens": self.prompt_tokens + self.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": self.reused_tokens},
        })
    }
}
