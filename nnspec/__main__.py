from nnspec.cli.main import main

main()
