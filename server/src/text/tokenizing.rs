//! Tokenizing, under a request's priority and deadline.

use std::sync::{Arc, Weak};

use crate::failure::{Answer, Failure};
use crate::schedule::Admitted;
use crate::shared::{Shared, offload};

/// Tokenizing this many bytes takes about 0.2 ms.
const QUICK_BYTES: usize = 512;

/// Tells whether anybody still waits for the tokens.
pub(super) struct Interest(Weak<()>);

/// A text that turns empty once nobody waits, so that the rest of a long list costs nothing.
pub(super) struct WantedText<'a>(&'a str, &'a Interest);

impl AsRef<str> for WantedText<'_> {
    fn as_ref(&self) -> &str {
        let Self(text, Interest(waiter)) = self;
        if waiter.strong_count() > 0 { text } else { "" }
    }
}

impl Interest {
    pub(super) fn in_texts<'a>(&'a self, texts: &'a [String]) -> Vec<WantedText<'a>> {
        texts.iter().map(|text| WantedText(text, self)).collect()
    }
}

/// Does `work`, which tokenizes so many bytes.
pub(super) async fn tokenize<T: Send + 'static>(
    shared: &Shared,
    admitted: &Admitted,
    bytes: usize,
    work: impl FnOnce(Interest) -> Answer<T> + Send + 'static,
) -> Answer<T> {
    let waiter = Arc::new(());
    let interest = Interest(Arc::downgrade(&waiter));
    if bytes <= QUICK_BYTES {
        return work(interest);
    }
    let in_turn = async {
        // Other requests take turns, which leaves threads for the urgent ones.
        let turn = if admitted.is_urgent() {
            None
        } else {
            shared.tokenizers.clone().acquire_owned().await.ok()
        };
        offload(true, move || {
            let _turn = turn;
            work(interest)
        })
        .await
    };
    let Some(deadline) = admitted.deadline else {
        return in_turn.await;
    };
    let timed = tokio::time::timeout_at(deadline.into(), in_turn).await;
    timed.unwrap_or_else(|_| Err(Failure::from(tindra::runtime::Error::Timeout)))
}
