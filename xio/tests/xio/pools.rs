use bareverbs::{MemoryOptions, Pages};

use crate::support::*;

fn slab(block_bytes: usize, min: usize, max: usize, step: usize) -> Slab {
    Slab::new().block_bytes(block_bytes).min(min).max(max).step(step)
}

fn blocks(pool: &MemoryPool) -> Vec<(usize, usize)> {
    pool.usage().iter().map(|slab| (slab.blocks, slab.available)).collect()
}

#[test]
fn a_slab_grows_by_its_step_to_its_maximum_and_then_the_next_is_used_whatever_the_pages() {
    for pages in [Pages::Normal, Pages::Transparent] {
        let options = PoolOptions::new().memory(MemoryOptions::new().pages(pages));
        let pool = MemoryPool::new(&soft0(), &[slab(1024, 0, 1, 1), slab(64, 1, 4, 2)], &options).unwrap();
        let mut taken = Vec::new();
        for expected in
            [[(1, 0), (0, 0)], [(3, 1), (0, 0)], [(3, 0), (0, 0)], [(4, 0), (0, 0)], [(4, 0), (1, 0)]]
        {
            taken.push(pool.take(10).unwrap());
            assert_eq!(blocks(&pool), expected);
        }
        assert!(taken.iter().all(|block| block.len() == 10));
        assert_eq!(pool.take(10).unwrap_err().kind(), ErrorKind::Exhausted);
        drop(taken);
        assert_eq!(blocks(&pool), [(4, 4), (1, 1)]);
    }
}

#[test]
fn smallest_slab_only_does_just_that() {
    let options = PoolOptions::new().smallest_slab_only(true);
    let pool = MemoryPool::new(&soft0(), &[slab(64, 0, 1, 1), slab(128, 1, 1, 1)], &options).unwrap();
    let _held = pool.take(64).unwrap();
    assert_eq!(pool.take(64).unwrap_err().kind(), ErrorKind::Exhausted);
    assert_eq!(pool.take(65).unwrap().capacity(), 128);
}

#[test]
fn blocks_are_aligned() {
    for alignment in [1, 256, 4096, 1 << 16] {
        let pool = MemoryPool::new(&soft0(), &[slab(300, 0, 5, 5).alignment(alignment)], &PoolOptions::new())
            .unwrap();
        let taken: Vec<_> = (0..5).map(|_| pool.take(300).unwrap()).collect();
        assert!(taken.iter().all(|block| block.as_ptr().addr() % alignment == 0 && block.len() == 300));
    }
}

#[test]
fn mistakes_and_failures_are_reported() {
    let new = |slabs: &[Slab]| MemoryPool::new(&soft0(), slabs, &PoolOptions::new());
    assert_eq!(new(&[]).unwrap().take(1).unwrap_err().to_string(), "the pool has no slab for 1 bytes");
    for (slabs, text) in [
        (&[slab(64, 0, 1, 1), slab(64, 0, 2, 1)][..], "two slabs"),
        (&[slab(0, 0, 1, 1)], "block_bytes is 0"),
        (&[slab(64, 2, 1, 1)], "max is 1"),
        (&[slab(64, 0, 1, 0)], "step is 0"),
        (&[slab(64, 0, 1, 1).alignment(48)], "alignment 48"),
        (&[slab(1 << 30, 1 << 23, 1 << 23, 1)], "8388608 blocks"),
    ] {
        let error = new(slabs).unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[test]
fn threads_that_grow_it_one_block_at_a_time_never_share_or_lose_one() {
    let pool = MemoryPool::new(&soft0(), &[slab(64, 0, 64, 1)], &PoolOptions::new()).unwrap();
    std::thread::scope(|scope| {
        for number in 0..4 {
            let pool = &pool;
            scope.spawn(move || {
                for _ in 0..500 {
                    let mut taken: Vec<_> = (0..8).map(|_| pool.take(64).unwrap()).collect();
                    taken.iter_mut().for_each(|block| block.fill(number));
                    std::hint::black_box(&mut taken);
                    assert!(taken.iter().all(|block| **block == [number; 64]));
                }
            });
        }
    });
    matched!(blocks(&pool)[0], (count @ 8.., available) if count == available);
}

#[test]
fn a_context_whose_pool_is_used_up_still_receives() {
    let pool = MemoryPool::new(&soft0(), &[slab(20_000, 0, 1, 1)], &PoolOptions::new()).unwrap();
    let mut pair = Pair::with(few().pool(pool.clone()), patient(), patient());
    let _held = pool.take(1).unwrap();
    assert!(*pair.echo(pattern(1, 20_000)).data() == pattern(1, 20_000));
}
