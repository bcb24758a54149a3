//! The metadata of a setting: its name, help, constraint, classes and requirements.

use toml::Value;

use super::applicability::Requirement;

/// One setting, or one table of settings.
#[derive(Debug)]
pub(super) struct Field {
    pub name: &'static str,
    pub help: &'static [&'static str],
    pub constraint: Constraint,
    pub classes: &'static [KeyClass],
    /// The setting has an effect only if all of these hold, after those of its table.
    pub requires: &'static [Requirement],
}

impl Field {
    /// The values of the attributes that a declaration omits.
    pub const DEFAULT: Self =
        Self { name: "", help: &[], constraint: Constraint::Any, classes: &[], requires: &[] };
}

/// A property of a setting that determines how the rest of the library treats it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyClass {
    /// Selects the table that other settings come from, so its override is applied first.
    Selector,
    /// May change when a run resumes.
    Resumable,
    /// Concerns one run only, so a policy file stores its default.
    RunOption,
    /// Runs that differ only in such settings are repetitions of one experiment.
    IgnoredForGrouping,
}

/// The classes of a setting that controls only where a run executes or what it records.
pub(super) const OPERATIONAL: &[KeyClass] =
    &[KeyClass::Resumable, KeyClass::RunOption, KeyClass::IgnoredForGrouping];

/// The valid values of a setting, beyond its type. For a list, it applies to each item.
#[derive(Clone, Copy, Debug)]
pub(super) enum Constraint {
    /// Any value of the setting's type.
    Any,
    /// An integer within these inclusive bounds, in any notation.
    Integer(i64, i64),
    /// A number that satisfies the predicate, and the predicate's description.
    Float(fn(f64) -> bool, &'static str),
    /// A table with arbitrary keys.
    AnyTable,
    /// A table of settings.
    Table(&'static [Field]),
}

use Constraint::{Float, Integer};

pub(super) const POSITIVE: Constraint = Float(|x| (1e-30..=1e30).contains(&x), "above 0");
pub(super) const NON_NEGATIVE: Constraint = Float(|x| (0.0..=1e30).contains(&x), "of 0 or more");
pub(super) const FRACTION: Constraint = Float(|x| (0.0..=1.0).contains(&x), "from 0 to 1");
pub(super) const POSITIVE_FRACTION: Constraint =
    Float(|x| (1e-6..=1.0).contains(&x), "above 0, up to 1");
pub(super) const DECAY: Constraint = Float(|x| (0.0..1.0).contains(&x), "from 0 to below 1");
pub(super) const LOG_STD: Constraint = Float(|x| (-10.0..=3.0).contains(&x), "from -10 to 3");
pub(super) const NOISE_SCALE: Constraint = Float(|x| (1e-4..=1e4).contains(&x), "from 1e-4 to 1e4");
pub(super) const STEP_COUNT: Constraint = Integer(1, 1 << 53);
pub(super) const SIZE: Constraint = Integer(1, 1 << 20);

impl Constraint {
    /// Converts `value` to the setting's type, such as `2e6` to an integer. The error describes the
    /// expected value.
    pub fn coerce_value(self, value: Value) -> Result<Value, String> {
        match (self, value) {
            (Self::Any | Self::Table(_), value) | (Self::AnyTable, value @ Value::Table(_)) => {
                Ok(value)
            }
            (Self::AnyTable, _) => Err(self.describe_expected()),
            (_, Value::Array(items)) => items
                .into_iter()
                .map(|item| self.coerce_value(item))
                .collect::<Result<_, _>>()
                .map(Value::Array),
            // Deserialization validates keywords such as "auto".
            (_, Value::String(keyword)) if keyword.chars().all(char::is_alphabetic) => {
                Ok(Value::String(keyword))
            }
            (Integer(min, max), value) => {
                let integer = value
                    .as_float()
                    .filter(|x| x.fract() == 0.0 && x.abs() < 9e18)
                    .map(|x| x as i64);
                let integer = integer.or(value.as_integer()).filter(|x| (min..=max).contains(x));
                integer.map(Value::Integer).ok_or_else(|| self.describe_expected())
            }
            (Float(is_valid, _), value) => {
                let number = value.as_float().or(value.as_integer().map(|x| x as f64));
                number
                    .filter(|x| is_valid(*x))
                    .map(Value::Float)
                    .ok_or_else(|| self.describe_expected())
            }
        }
    }

    fn describe_expected(self) -> String {
        match self {
            Integer(min, max) if max >= 1 << 53 => format!("an integer from {min} to {max:.1e}"),
            Integer(min, max) => format!("an integer from {min} to {max}"),
            Float(_, description) => format!("a number {description}"),
            Self::AnyTable | Self::Table(_) => "a table".into(),
            Self::Any => "any value".into(),
        }
    }
}

/// Every setting under `fields`, with its dotted key.
pub(super) fn list_leaf_fields(fields: &'static [Field]) -> Vec<(String, &'static Field)> {
    let expand_field = |field: &'static Field| match field.constraint {
        Constraint::Table(children) => list_leaf_fields(children)
            .into_iter()
            .map(|(name, leaf)| (format!("{}.{name}", field.name), leaf))
            .collect(),
        _ => vec![(field.name.to_owned(), field)],
    };
    fields.iter().flat_map(expand_field).collect()
}

/// The fields that the segments of `key` name, outermost first, up to the first unknown segment.
pub(super) fn resolve_field_path(mut fields: &'static [Field], key: &str) -> Vec<&'static Field> {
    let path = key.split('.').map_while(|name| {
        let field = fields.iter().find(|field| field.name == name)?;
        fields = if let Constraint::Table(children) = field.constraint { children } else { &[] };
        Some(field)
    });
    path.collect()
}

/// Declares tables of settings.
///
/// A setting is `name: Type = default` under its help, followed by any of [`Field`]'s `constraint`,
/// `classes` and `requires`. Nested tables come last, inside `tables { ... }`.
macro_rules! settings {
    ($(
        $(#[doc = $description:literal])+
        $table:ident {
            $(
                $(#[doc = $help:literal])+
                $name:ident: $type:ty = $default:expr $(, $attribute:ident: $value:expr)*;
            )+
            $(tables {$(
                $(#[doc = $child_help:literal])+
                $child:ident: $child_type:ident $(, requires: $child_requires:expr)?;
            )+})?
        }
    )+) => {$(
        $(#[doc = $description])+
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $table {
            $( $(#[doc = $help])+ pub $name: $type, )+
            $($( $(#[doc = $child_help])+ pub $child: $child_type, )+)?
        }

        impl Default for $table {
            fn default() -> Self {
                Self { $( $name: $default, )+ $($( $child: $child_type::default(), )+)? }
            }
        }

        impl $table {
            #[allow(clippy::needless_update)]
            pub(super) const FIELDS: &[$crate::config::schema::Field] = {
                use $crate::config::schema::Field;
                &[
                    $(Field {
                        name: stringify!($name),
                        help: &[$($help),+],
                        $($attribute: $value,)*
                        ..Field::DEFAULT
                    },)+
                    $($(Field {
                        name: stringify!($child),
                        help: &[$($child_help),+],
                        constraint: $crate::config::schema::Constraint::Table($child_type::FIELDS),
                        $(requires: $child_requires,)?
                        ..Field::DEFAULT
                    },)+)?
                ]
            };

            /// Resets every setting of `class` to its default.
            pub(super) fn reset_class(&mut self, class: $crate::config::KeyClass) {
                let mut fields = Self::FIELDS.iter();
                $(if fields.next().is_some_and(|field| field.classes.contains(&class)) {
                    self.$name = $default;
                })+
                $($( self.$child.reset_class(class); )+)?
            }
        }
    )+};
}
pub(super) use settings;
