//! Serializes settings as a commented TOML file or as a flat list.

use toml::{Table, Value};

use super::{
    Config,
    keys::list_keys,
    load::get_or_insert_value,
    schema::{Constraint, Field},
};
use crate::Result;

impl Config {
    /// Every setting with its help, as TOML that parses to the same settings.
    pub fn to_toml(&self) -> Result<String> {
        let mut text = String::new();
        write_table(&mut text, Self::FIELDS, &self.to_table()?);
        Ok(text)
    }

    /// Every setting's dotted key and value.
    pub fn entries(&self) -> Result<Vec<(String, Value)>> {
        let mut table = self.to_table()?;
        Ok(list_keys()
            .map(|key| (key.clone(), get_or_insert_value(&mut table, &key).clone()))
            .collect())
    }
}

fn write_table(text: &mut String, fields: &[Field], table: &Table) {
    for Field { name, help, constraint, .. } in fields {
        let help: String = help.iter().map(|line| format!("#{line}\n")).collect();
        match (constraint, &table[*name]) {
            (Constraint::Table(fields), Value::Table(inner)) => {
                *text += &format!("\n{help}[{name}]\n");
                write_table(text, fields, inner);
            }
            (_, value) => *text += &format!("{help}{name} = {value}\n"),
        }
    }
}
