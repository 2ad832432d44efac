from heddle.api.cli.main import main

main()
