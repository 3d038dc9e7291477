from agpt_tui.cli.main import main

main()
