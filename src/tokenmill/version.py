"""The one place of the version. The package's metadata and the reports take it from here."""

VERSION = "0.2.0"
