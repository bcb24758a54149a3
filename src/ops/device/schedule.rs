//! From a sequence of commands to a graph: which kernels fuse, and which nodes must wait for which.

use std::ops::Range;

use super::{Command, Domain, Operand};

/// This bounds a fused kernel's parameters and registers.
const MAX_FUSED_COUNT: usize = 12;

/// One launch: a library call, or consecutive kernels that run as one.
#[derive(Clone, Debug)]
pub(super) struct Node {
    pub commands: Range<usize>,
    /// Earlier nodes that must finish first, less those that the others imply.
    pub dependencies: Vec<usize>,
}

/// A node for each command, or with `fuses` for each run of kernels that can share threads.
pub(super) fn group_commands(commands: &[Command], fuses: bool) -> Vec<Node> {
    let mut nodes: Vec<Node> = Vec::new();
    for (index, command) in commands.iter().enumerate() {
        match nodes.last_mut() {
            Some(last) if fuses && can_fuse(&commands[last.commands.clone()], command) => {
                last.commands.end += 1
            }
            _ => nodes.push(Node { commands: index..index + 1, dependencies: Vec::new() }),
        }
    }
    nodes
}

/// Whether `next` depends on `group`, and only ever on what the same thread did there.
fn can_fuse(group: &[Command], next: &Command) -> bool {
    let (Command::Kernel { domain, .. }, Command::Kernel { domain: next_domain, .. }) =
        (&group[0], next)
    else {
        return false;
    };
    if domain != next_domain || group.len() == MAX_FUSED_COUNT {
        return false;
    }
    let is_thread_local = |earlier: &Operand, later: &Operand| match *domain {
        Domain::Rows(1) => true,
        Domain::Rows(rows) => earlier.is_same_view(later) && later.rows == rows,
        Domain::Chunks(shape) => earlier.is_same_view(later) && (later.rows, later.cols) == shape,
        Domain::Threads(_) => false,
    };
    let (operands, mut is_dependent) = (next.list_operands(), false);
    for earlier in group.iter().flat_map(Command::list_operands) {
        for later in operands.iter().filter(|later| later.conflicts_with(&earlier)) {
            if !is_thread_local(&earlier, later) {
                return false;
            }
            is_dependent = true;
        }
    }
    is_dependent
}

/// Orders each pair of nodes whose memory accesses conflict, and no others.
pub(super) fn find_dependencies(commands: &[Command], nodes: &mut [Node]) {
    let operands: Vec<Vec<Operand>> = nodes
        .iter()
        .map(|node| {
            commands[node.commands.clone()].iter().flat_map(Command::list_operands).collect()
        })
        .collect();
    let mut ancestors: Vec<Vec<bool>> = Vec::new();
    for (index, node) in nodes.iter_mut().enumerate() {
        let mut is_ancestor = vec![false; index];
        for earlier in (0..index).rev() {
            let conflicts =
                |own: &Operand| operands[earlier].iter().any(|other| own.conflicts_with(other));
            if !is_ancestor[earlier] && operands[index].iter().any(conflicts) {
                node.dependencies.push(earlier);
                is_ancestor[earlier] = true;
                is_ancestor
                    .iter_mut()
                    .zip(&ancestors[earlier])
                    .for_each(|(own, other)| *own |= other);
            }
        }
        ancestors.push(is_ancestor);
    }
}

/// The disjoint ranges of addresses that `commands` write, in ascending order.
pub(super) fn list_written_spans(commands: &[Command]) -> Vec<Range<usize>> {
    let written =
        commands.iter().flat_map(Command::list_operands).filter(|operand| operand.is_written);
    let mut spans: Vec<_> =
        written.map(|operand| operand.span()).filter(|span| !span.is_empty()).collect();
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, merged| {
        let overlaps = next.start < merged.end;
        if overlaps {
            merged.end = merged.end.max(next.end);
        }
        overlaps
    });
    spans
}
