"""Everything that touches Ray. Imported only as `raydata_stats.actors`."""
