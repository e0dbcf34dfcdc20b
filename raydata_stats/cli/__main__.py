from raydata_stats.cli import main

main(prog_name="raydata-stats")
