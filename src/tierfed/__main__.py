from tierfed.cli.main import main

main()
