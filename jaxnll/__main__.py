from jaxnll.cli.commands import main

main()
