from onceward.cli.main import main

main()
