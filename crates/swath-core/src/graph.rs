//! Which job comes after which.

use crate::{Error, Result};

/// Every job's position, each after those in its `upstream`.
pub fn order(names: &[&str], upstream: &[Vec<usize>]) -> Result<Vec<usize>> {
    let mut order = Vec::with_capacity(names.len());
    let mut placed = vec![false; names.len()];
    while let Some(left) = placed.iter().position(|placed| !placed) {
        let ready = |&job: &usize| !placed[job] && upstream[job].iter().all(|&up| placed[up]);
        let Some(next) = (left..names.len()).find(ready) else {
            let cycle = cycle_from(left, upstream, &placed);
            let path: Vec<_> = cycle.into_iter().rev().map(|job| names[job]).collect();
            return Err(Error::usage(format!(
                "these jobs form a cycle, each needing what the one before it writes: {}",
                path.join(" → ")
            )));
        };
        placed[next] = true;
        order.push(next);
    }
    Ok(order)
}

/// Every job that could not be placed waits for another such job, so the walk must close.
fn cycle_from(start: usize, upstream: &[Vec<usize>], placed: &[bool]) -> Vec<usize> {
    let mut path = vec![start];
    while let Some(&next) = upstream[path[path.len() - 1]].iter().find(|&&up| !placed[up]) {
        let seen = path.iter().position(|&job| job == next);
        path.push(next);
        if let Some(first) = seen {
            return path.split_off(first);
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_follow_what_they_depend_on() {
        assert_eq!(order(&["a", "b", "c"], &[vec![2], vec![], vec![1]]).unwrap(), [1, 2, 0]);
    }

    #[test]
    fn a_cycle_is_named_without_its_bystanders() {
        let error = order(&["a", "b", "c"], &[vec![1], vec![2], vec![1]]).unwrap_err();
        assert!(error.message.ends_with(": b → c → b"), "{error}");
    }
}
