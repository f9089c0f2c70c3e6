//! Each task is a number: usually the rank that it was pushed on.

use super::*;

fn equal_requests(count: usize, tasks_on: &[usize]) -> Ranking<usize> {
    let mut ranking = Ranking::new();
    for _ in 0..count {
        ranking.acquire(0);
    }
    push(&mut ranking, tasks_on);
    ranking
}

fn push(ranking: &mut Ranking<usize>, ranks: &[usize]) {
    for &rank in ranks {
        ranking.push(HandleId(rank), TaskKind::Inter, rank);
    }
}

fn general() -> Searcher {
    Searcher::general()
}

fn search(
    ranking: &mut Ranking<usize>,
    searcher: &mut Searcher,
    ranks: Range<usize>,
) -> Option<usize> {
    ranking
        .search(searcher, ranks)
        .map(|dequeued| dequeued.task)
}

fn take_all(ranking: &mut Ranking<usize>, mut searcher: Searcher) -> Vec<usize> {
    std::iter::from_fn(|| ranking.take(&mut searcher).map(|dequeued| dequeued.task)).collect()
}

#[test]
fn handles_are_reranked_on_acquire_and_release() {
    let priorities = |ranking: &Ranking<()>| -> Vec<i32> {
        ranking
            .ranks
            .iter()
            .map(|&index| ranking.handles[index].urgency.priority)
            .collect()
    };
    let mut ranking = Ranking::new();
    let [two, ..] = [2, 1, 3].map(|priority| ranking.acquire(priority).0);
    assert_eq!(priorities(&ranking), [3, 2, 1]);
    ranking.release(two);
    ranking.acquire(5);
    ranking.acquire(4);
    assert_eq!(priorities(&ranking), [5, 4, 3, 1]);
}

#[test]
fn queues_are_first_in_first_out() {
    for kind in [TaskKind::Inter, TaskKind::Intra] {
        let mut ranking = equal_requests(1, &[]);
        ranking.push(HandleId(0), kind, 10);
        assert_eq!(ranking.queued(), 1);
        ranking.push(HandleId(0), kind, 20);
        assert_eq!(ranking.queued(), 2);
        assert_eq!(take_all(&mut ranking, general()), [10, 20]);
    }
}

#[test]
fn equals_take_turns() {
    assert_eq!(
        take_all(&mut equal_requests(5, &[2, 2, 3, 3]), general()),
        [2, 3, 2, 3]
    );
}

#[test]
fn a_search_stays_in_its_range() {
    let mut ranking = equal_requests(5, &[3]);
    let mut worker = general();
    assert_eq!(search(&mut ranking, &mut worker, 0..3), None);
    assert_eq!(search(&mut ranking, &mut worker, 0..5), Some(3));
}

#[test]
fn a_cursor_before_the_range_jumps_to_its_start() {
    let mut ranking = equal_requests(5, &[2, 3]);
    let mut worker = general();
    assert_eq!(search(&mut ranking, &mut worker, 3..5), Some(3));
    assert_eq!(search(&mut ranking, &mut worker, 0..5), Some(2));
}

#[test]
fn a_cursor_past_the_range_jumps_to_its_start() {
    let mut ranking = equal_requests(5, &[2]);
    let mut worker = general();
    assert_eq!(search(&mut ranking, &mut worker, 0..5), Some(2));
    push(&mut ranking, &[2, 3]);
    assert_eq!(search(&mut ranking, &mut worker, 0..3), Some(2));
    assert_eq!(search(&mut ranking, &mut worker, 0..5), Some(3));
}

fn intra_then_inter() -> Ranking<usize> {
    let mut ranking = equal_requests(5, &[]);
    ranking.push(HandleId(2), TaskKind::Intra, 10);
    ranking.push(HandleId(2), TaskKind::Inter, 20);
    ranking
}

#[test]
fn inter_tasks_come_first() {
    assert_eq!(take_all(&mut intra_then_inter(), general()), [20, 10]);
}

#[test]
fn intra_workers_take_only_intra_tasks() {
    assert_eq!(take_all(&mut intra_then_inter(), Searcher::intra()), [10]);
}

#[test]
fn the_eleventh_inter_task_is_withheld() {
    let mut ranking = equal_requests(5, &[2; 11]);
    assert_eq!(take_all(&mut ranking, general()).len(), 10);
    assert!(ranking.best(true).is_none());
    ranking.end_inter_task(HandleId(2));
    assert_eq!(take_all(&mut ranking, Searcher::intra()), []);
    assert_eq!(take_all(&mut ranking, general()), [2]);
}

#[test]
fn a_sub_pool_serves_its_own_ranks_first() {
    let mut ranking = equal_requests(4, &[0, 0, 1, 1, 2, 2, 3, 3]);
    assert_eq!(
        take_all(&mut ranking, Searcher::sub_pool(0.0..0.5)),
        [0, 1, 0, 1, 2, 2, 3, 3]
    );
}

#[test]
fn a_low_sub_pool_protects_low_priorities_from_preemption() {
    let mut ranking = Ranking::new();
    for priority in [9, 0] {
        let (handle, _) = ranking.acquire(priority);
        ranking.push(handle, TaskKind::Inter, priority);
    }
    let mut worker = Searcher::sub_pool(0.5..1.0);
    let order: Vec<_> = std::iter::from_fn(|| ranking.take(&mut worker))
        .map(|t| (t.task, t.non_preemptible))
        .collect();
    assert_eq!(order, [(0, true), (9, false)]);
}

#[test]
fn a_released_handle_stays_until_its_tasks_end() {
    let mut ranking = equal_requests(1, &[0]);
    ranking.release(HandleId(0));
    assert_eq!(take_all(&mut ranking, general()), [0]);
    assert_eq!(ranking.active(), 1);
    ranking.end_inter_task(HandleId(0));
    assert_eq!(ranking.active(), 0);
}
