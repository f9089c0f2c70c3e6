//! An async search service whose queries overtake the bulk job that indexes documents, on one pool
//! of threads.
//!
//! Tindra's requests are futures, so one thread of tokio serves everything and is never blocked by
//! a model.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use tindra::RunOptions;
use tindra_programs::{Embedder, dot};
use tokio::task::JoinSet;

const TOPICS: [&str; 4] = [
    "baking sourdough bread",
    "repairing a bicycle",
    "the moons of Jupiter",
    "filing a tax return",
];
const QUERIES: [&str; 4] = [
    "my loaf will not rise",
    "the chain keeps slipping",
    "how big is Europa",
    "what can I deduct",
];
const INDEXERS: usize = 4;

struct Service {
    embedder: Embedder,
    /// A topic and an embedding for each document.
    index: Mutex<Vec<(&'static str, Vec<f32>)>>,
}

impl Service {
    async fn embed(
        &self,
        texts: &[impl AsRef<str>],
        options: &RunOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let request = self.embedder.request(texts)?;
        let answer = self.embedder.model.submit(request, options)?.await;
        Embedder::embeddings(&answer.into_result()?)
    }

    /// Indexes batches of long documents until it is dropped, which cancels the batch that is
    /// running.
    async fn index_forever(self: Arc<Self>) -> Result<()> {
        let documents = TOPICS.map(|topic| format!("These are some notes on {topic}. ").repeat(10));
        let options = RunOptions::new().with_priority(-1);
        loop {
            let embeddings = self.embed(&documents, &options).await?;
            let entries = TOPICS.into_iter().zip(embeddings);
            self.index.lock().unwrap().extend(entries);
        }
    }

    /// The topic of the closest document so far.
    async fn search(&self, query: &str, priority: i32) -> Result<Option<&'static str>> {
        let options = RunOptions::new()
            .with_priority(priority)
            .with_timeout(Duration::from_secs(30));
        let wanted = self.embed(&[query], &options).await?.remove(0);
        let index = self.index.lock().unwrap();
        let scores = index
            .iter()
            .map(|(topic, embedding)| (*topic, dot(embedding, &wanted)));
        let closest = scores.max_by(|a, b| a.1.total_cmp(&b.1));
        Ok(closest.map(|(topic, _)| topic))
    }

    async fn answer_queries(&self, heading: &str, priority: i32) -> Result<()> {
        println!("{heading}");
        for query in QUERIES {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let start = Instant::now();
            let topic = self.search(query, priority).await?.unwrap_or("nothing yet");
            let milliseconds = 1e3 * start.elapsed().as_secs_f64();
            println!("{milliseconds:8.1} ms  {query}: {topic}");
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    // Loading blocks, so it comes before the runtime.
    let service = Arc::new(Service {
        embedder: Embedder::load()?,
        index: Mutex::default(),
    });
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?
        .block_on(serve(service))
}

async fn serve(service: Arc<Service>) -> Result<()> {
    service.answer_queries("Idle:", 0).await?;

    let mut bulk: JoinSet<_> = (0..INDEXERS)
        .map(|_| service.clone().index_forever())
        .collect();
    service
        .answer_queries("Beside the bulk job, at its priority:", -1)
        .await?;
    service
        .answer_queries("Beside the bulk job, at a higher priority:", 1)
        .await?;

    // An indexer that has ended has failed.
    if let Some(ended) = bulk.try_join_next() {
        ended??;
    }
    println!(
        "{} documents were indexed meanwhile.",
        service.index.lock().unwrap().len()
    );
    Ok(())
}
