//! Resolves the inputs and outputs of `coagent.modules`, and sorts the modules topologically.

use std::ops::Range;

use crate::{
    Error, Result,
    config::ModuleSpec,
    error::{require, suggest_name},
    spaces::{ObservationKind, SpaceComponent, Spaces},
};

/// An input of a module.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Input {
    /// Columns of the features.
    Features(Range<usize>),
    /// One of the observation's images.
    Image(usize),
    /// Another module's sample, by its index in the settings.
    Module(usize),
}

/// A module, with its names resolved.
#[derive(Debug)]
pub(super) struct ResolvedModule {
    pub index: usize,
    pub inputs: Vec<Input>,
    /// The range of action values that it outputs. `None` for a hidden module.
    pub actions: Option<Range<usize>>,
}

/// Resolves `specs`, and returns the modules in topological order.
pub(super) fn resolve_module_graph(
    specs: &[ModuleSpec],
    spaces: &Spaces,
) -> Result<Vec<ResolvedModule>> {
    let mut pending = Vec::new();
    for (index, spec) in specs.iter().enumerate() {
        let name = &spec.name;
        let is_identifier =
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        require!(
            is_identifier && !["observation", "action", "critic"].contains(&&**name),
            "a module cannot be named `{name}`: use letters, digits, - and _, and not `observation`, `action` or `critic`"
        );
        require!(
            specs[..index].iter().all(|other| other.name != *name),
            "two modules are named `{name}`"
        );
        require!(!spec.inputs.is_empty(), "module `{name}` has no inputs");
        let add_context = |cause: Error| Error::Config(format!("module `{name}` {cause}"));
        let inputs = spec
            .inputs
            .iter()
            .map(|input| resolve_input(input, specs, spaces))
            .collect::<Result<Vec<_>>>()
            .map_err(add_context)?;
        let actions = spec
            .output
            .as_ref()
            .map(|output| resolve_output(output, spaces))
            .transpose()
            .map_err(add_context)?;
        pending.push(ResolvedModule { index, inputs: inputs.concat(), actions });
    }

    let list_parents = |module: &ResolvedModule| -> Vec<usize> {
        module
            .inputs
            .iter()
            .filter_map(
                |input| if let Input::Module(parent) = input { Some(*parent) } else { None },
            )
            .collect()
    };
    let mut order: Vec<ResolvedModule> = Vec::new();
    while !pending.is_empty() {
        let find_pending_parent = |module: &ResolvedModule| {
            list_parents(module)
                .into_iter()
                .find(|&parent| order.iter().all(|sorted| sorted.index != parent))
        };
        match pending.iter().position(|module| find_pending_parent(module).is_none()) {
            Some(ready) => order.push(pending.remove(ready)),
            None => {
                let find_next = |index: &usize| {
                    pending
                        .iter()
                        .find(|module| module.index == *index)
                        .and_then(find_pending_parent)
                };
                // A walk of as many steps as there are modules ends inside the cycle.
                let start =
                    std::iter::successors(Some(pending[0].index), find_next).nth(specs.len());
                let rest = std::iter::successors(start, find_next)
                    .skip(1)
                    .take_while(|index| Some(*index) != start);
                let names: Vec<_> = start
                    .into_iter()
                    .chain(rest)
                    .chain(start)
                    .map(|index| format!("`{}`", specs[index].name))
                    .collect();
                return Err(Error::Config(format!(
                    "modules form a cycle: {}",
                    names.join(" reads ")
                )));
            }
        }
    }
    for module in &order {
        let (name, is_read) = (
            &specs[module.index].name,
            order.iter().any(|other| list_parents(other).contains(&module.index)),
        );
        require!(
            is_read || module.actions.is_some(),
            "nothing reads module `{name}`, and it has no `output`"
        );
        require!(
            !is_read || module.actions.is_none(),
            "module `{name}` outputs an action, so no other module can read it"
        );
    }
    for value in 0..spaces.actions().len() {
        let producers = order.iter().filter(|module| {
            module.actions.as_ref().is_some_and(|actions| actions.contains(&value))
        });
        let names: Vec<_> =
            producers.map(|module| format!("`{}`", specs[module.index].name)).collect();
        require!(
            !names.is_empty(),
            "no module outputs action[{value}]: give one `output = \"action[{value}]\"`"
        );
        require!(
            names.len() == 1,
            "modules {} output the same value, action[{value}]",
            names.join(" and ")
        );
    }
    Ok(order)
}

/// The components under `key`, and an optional range of their values.
struct Selection<'a> {
    key: &'a str,
    range: Option<Range<usize>>,
}

/// Whether `component` is named `key` or is nested under it. An empty `key` matches all.
fn is_nested_under<Kind>(component: &SpaceComponent<Kind>, key: &str) -> bool {
    let rest = component.name.strip_prefix(key);
    key.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Parses `SPACE` or `SPACE.KEY`, with an optional `[i]` or `[i:j]`. Returns `None` if `text` does
/// not refer to `space_name`.
fn parse_selection<'a, Kind>(
    text: &'a str,
    space_name: &str,
    components: &[SpaceComponent<Kind>],
) -> Result<Option<Selection<'a>>> {
    let (path, slice) = text
        .strip_suffix(']')
        .and_then(|text| text.rsplit_once('['))
        .map_or((text, None), |(path, slice)| (path, Some(slice)));
    let Some(key) = path
        .strip_prefix(space_name)
        .and_then(|rest| rest.strip_prefix('.').or(rest.is_empty().then_some("")))
    else {
        return Ok(None);
    };
    let is_selected = |component: &SpaceComponent<Kind>| is_nested_under(component, key);
    require!(
        components.iter().any(is_selected),
        "names `{text}`, but the {space_name} has no such component{}",
        suggest_name(
            path,
            components
                .iter()
                .filter(|component| !component.name.is_empty())
                .map(|component| format!("{space_name}.{}", component.name))
        )
    );
    let size: usize = components
        .iter()
        .filter(|component| is_selected(component))
        .map(SpaceComponent::size)
        .sum();
    let range = slice.map(|slice| {
        let parse_index = |text: &str, default: usize| {
            if text.trim().is_empty() { Some(default) } else { text.trim().parse().ok() }
        };
        let range = match slice.split_once(':') {
            Some((start, end)) => parse_index(start, 0).zip(parse_index(end, size)),
            None => parse_index(slice, size).map(|index: usize| (index, index.saturating_add(1))),
        };
        let range =
            range.filter(|(start, end)| start < end && *end <= size).map(|(start, end)| start..end);
        range.ok_or_else(|| {
            Error::Config(format!("names `{text}`, but `{path}` has only the values [0:{size}]"))
        })
    });
    Ok(Some(Selection { key, range: range.transpose()? }))
}

fn resolve_input(text: &str, specs: &[ModuleSpec], spaces: &Spaces) -> Result<Vec<Input>> {
    let Some(Selection { key, range }) = parse_selection(text, "observation", &spaces.observation)?
    else {
        let candidates = specs.iter().map(|spec| &*spec.name).chain(["observation"]);
        let index = specs.iter().position(|spec| spec.name == text);
        return index.map(|index| vec![Input::Module(index)]).ok_or_else(|| {
            Error::Config(format!(
                "reads `{text}`, which is neither a module nor a component of the observation{}",
                suggest_name(text, candidates)
            ))
        });
    };
    let is_selected = |component: &SpaceComponent<_>| is_nested_under(component, key);
    let images = spaces.images().enumerate().filter(|(_, (component, _))| is_selected(component));
    let mut inputs: Vec<Input> = images.map(|(image, _)| Input::Image(image)).collect();
    require!(inputs.is_empty() || range.is_none(), "names `{text}`, but an image cannot be sliced");

    let (mut column, mut value) = (0, 0);
    for component in spaces.flat_components() {
        for index in 0..component.size() {
            let width = if let ObservationKind::Discrete(ranges) = &component.kind {
                ranges[index].n
            } else {
                1
            };
            if is_selected(component) && range.as_ref().is_none_or(|range| range.contains(&value)) {
                match inputs.last_mut() {
                    Some(Input::Features(columns)) if columns.end == column => columns.end += width,
                    _ => inputs.push(Input::Features(column..column + width)),
                }
            }
            (column, value) = (column + width, value + usize::from(is_selected(component)));
        }
    }
    Ok(inputs)
}

fn resolve_output(text: &str, spaces: &Spaces) -> Result<Range<usize>> {
    let Some(Selection { key, range }) = parse_selection(text, "action", &spaces.action)? else {
        return Err(Error::Config(format!(
            "has the output `{text}`, which is not `action` or a component of it"
        )));
    };
    let is_selected = |component: &SpaceComponent<_>| is_nested_under(component, key);
    let start: usize = spaces
        .action
        .iter()
        .take_while(|component| !is_selected(component))
        .map(SpaceComponent::size)
        .sum();
    let range = range.unwrap_or(
        0..spaces
            .action
            .iter()
            .filter(|component| is_selected(component))
            .map(SpaceComponent::size)
            .sum(),
    );
    Ok(start + range.start..start + range.end)
}
